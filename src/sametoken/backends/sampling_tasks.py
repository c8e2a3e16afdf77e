"""Writes sampling metadata as the kernel's input and reads its answers, for either device."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import sampling
from ..kernels.constants import LANES
from ..kernels.sampling_tasks import (
    ANSWER,
    COUNTS,
    CUT,
    DRAW,
    LIST,
    NORMALIZE,
    PHASES,
    SERIAL_PHASES,
    TASK,
    TOO_CLOSE,
    WEIGH,
)
from .batch import require
from .sampling import ERRORS, PendingToken, SampledToken, SamplingMetadata, num_known, restricted
from .steps import Array, BatchSize, Count, Step, Strided

Patch = tuple[int, PendingToken]
"""A token that is still being sampled, and the offset of the four bytes where it belongs."""

# Quicker than NumPy's conversion of records.
_TASK, _ANSWER = (
    struct.Struct("".join("d" if record[name].kind == "f" else "q" for name in record.names or ()))
    for record in (TASK, ANSWER)
)
_NO_RESTRICTION, _NO_LISTS = (0, 0, 0), (0, 0, 0, 0, 0)
_LONG_HISTORY = 512  # from here on NumPy counts its tokens, which the kernel would go through one by one


class _Top(NamedTuple):
    start: int
    room: int


class SamplingTasks:
    """One call of the kernel. `kernels.sampling_tasks` describes its input and output."""

    def __init__(self, batch: Sequence[SamplingMetadata], logits: Strided, num_rows: int) -> None:
        self._batch, self._width = batch, logits.width
        self.input = bytearray(len(batch) * _TASK.size)
        self.output_bytes = len(batch) * _ANSWER.size
        self.patches: list[Patch] = []
        self._tops: dict[int, _Top] = {}
        for index, metadata in enumerate(batch):
            row, settings, output_index, _, bias, scored_token, adjusted, allowed, tail = metadata
            require(0 <= row < num_rows and 0 <= (scored_token or 0) < logits.width, "a row or a scored token")
            top, num_top = self.output_bytes, min(settings.num_top_logprobs, logits.width)
            if num_top:
                self._tops[index], self.output_bytes = _Top(top, num_top), top + 8 * num_top
            is_restricted = adjusted is not None or allowed is not None or tail
            restriction = self._add_restriction(metadata) if is_restricted else _NO_RESTRICTION
            lists = self._add_lists(metadata) if bias or settings.has_penalties else _NO_LISTS
            _TASK.pack_into(
                self.input,
                index * _TASK.size,
                row * logits.stride,
                output_index,
                -1 if scored_token is None else scored_token,
                settings.noise_key,
                min(settings.top_k, logits.width),
                settings.processed_logprobs,
                settings.is_ranked and scored_token is not None,
                num_top,
                top,
                settings.repetition_penalty,
                settings.presence_penalty,
                settings.frequency_penalty,
                settings.temperature,
                settings.top_p,
                settings.min_p,
                *restriction,
                *lists,
            )

    def counts(self, num_parts: int) -> list[int]:
        """The items of each phase, which are none if no row needs it."""
        settings = [metadata.settings for metadata in self._batch]
        has_lists = any(each.num_top_logprobs or each.is_ranked for each in settings)
        is_needed = {
            WEIGH: any(metadata.tail for metadata in self._batch),
            CUT: any(each.temperature > 0 and (each.top_k or each.top_p < 1) for each in settings),
            DRAW: any(each.temperature > 0 or each.processed_logprobs for each in settings),
            NORMALIZE: has_lists,
            LIST: has_lists,
        }
        return [_num_items(phase, len(settings), num_parts) * is_needed.get(phase, True) for phase in PHASES]

    def answers(self, output: memoryview) -> list[SampledToken]:
        tokens = list[SampledToken]()
        for token, logprob, rank, count in _ANSWER.iter_unpack(output[: len(self._batch) * _ANSWER.size]):
            top = self._likeliest(output, self._tops[len(tokens)], count) if count else {}
            tokens.append(SampledToken(token, logprob, top, ERRORS.get(token), rank))
        return tokens

    def _likeliest(self, output: memoryview, top: _Top, count: int) -> dict[int, float]:
        ids = struct.unpack_from(f"{count}i", output, top.start)
        logprobs = struct.unpack_from(f"{count}f", output, top.start + 4 * top.room)
        return dict(sorted(zip(ids, logprobs, strict=True), key=lambda pair: -pair[1]))

    def _add(self, data: bytes) -> int:
        start = len(self.input)
        self.input += data + bytes(-len(data) % 8)
        return start

    def _add_restriction(self, metadata: SamplingMetadata) -> tuple[int, int, int]:
        if metadata.adjusted is not None:
            require(len(metadata.adjusted) == self._width, "the number of scores")
            return self._add(restricted(metadata, metadata.adjusted).tobytes() + bytes(4 * LANES)), 0, 0
        tail = metadata.tail if 0 < metadata.tail < self._width else 0
        if metadata.allowed is None:
            return 0, 0, tail
        require(len(metadata.allowed) == self._width, "a mask's length")
        return 0, self._add(np.packbits(metadata.allowed, bitorder="little").tobytes()), tail

    def _add_lists(self, metadata: SamplingMetadata) -> tuple[int, int, int, int, int]:
        history, bias = metadata.history if metadata.settings.has_penalties else (), metadata.bias or {}
        distinct = counts = b""
        if len(history) >= _LONG_HISTORY:
            count = num_known(history)
            (distinct, counts), history = _count_tokens(history, count, metadata.output_index), history[count:]
        ids = [*bias, *history]
        require(not ids or min(ids) >= 0, "a token id")
        values = len(self.input)
        self.input += counts + struct.pack(f"{len(bias)}d", *bias.values())
        tokens = self._add(distinct + struct.pack(f"{len(ids)}i", *ids))
        if history and isinstance(history[-1], PendingToken):
            self.patches += patches_of(ids, tokens + len(distinct))
        return tokens, values, len(distinct) // 4, len(bias), len(history)


def _count_tokens(history: Sequence[int], count: int, output_index: int) -> tuple[bytes, bytes]:
    """The distinct ones of the first `count` tokens as int32, and how often each is in the output as float64."""
    ids = np.frombuffer(struct.pack(f"{len(history)}i", *history), np.int32, count)
    ordered, is_first = np.sort(ids), np.ones(count, bool)
    require(ordered[0] >= 0, "a token id")
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    distinct, output = ordered[is_first], np.sort(ids[max(len(history) - output_index, 0) :])
    counts = np.bincount(distinct.searchsorted(output), minlength=len(distinct))
    return distinct.tobytes(), counts.astype(np.float64).tobytes()


def patches_of(token_ids: Sequence[int], start: int) -> list[Patch]:
    """For ids that lie as int32 from that offset on."""
    pending = range(num_known(token_ids), len(token_ids))
    return [(start + 4 * index, token) for index in pending if isinstance(token := token_ids[index], PendingToken)]


def sampling_steps(header: Array, logits: Strided, num_parts: int, scratch_floats: int = 0) -> list[Step]:
    """A `BatchSize`'s logit rows are the tasks."""

    def step(phase: int) -> Step:
        def expected(size: BatchSize) -> int:
            return _num_items(phase, size.num_logit_rows, num_parts)

        arguments = (header, logits.data, logits.width, sampling.workspace_floats(logits.width), phase)
        count = Count.at(header[COUNTS + phase :], expected)
        return Step(sampling.sample, arguments, count, scratch_floats=scratch_floats)

    return list(map(step, PHASES))


def settle_close_tails(
    batch: Sequence[SamplingMetadata],
    tokens: list[SampledToken],
    read: Callable[[int], NDArray[Any]],
    sample: Callable[[Sequence[SamplingMetadata]], list[SampledToken]],
) -> list[SampledToken]:
    """Where float32 could not decide the rule of the tail, it is decided exactly and the row is sampled again."""
    if close := [index for index, token in enumerate(tokens) if token.token_id == TOO_CLOSE]:
        again = [batch[index]._replace(adjusted=read(batch[index].row)) for index in close]
        for index, token in zip(close, sample(again), strict=True):
            tokens[index] = token
    return tokens


def _num_items(phase: int, num_rows: int, num_parts: int) -> int:
    return num_rows if phase in SERIAL_PHASES else num_rows * num_parts
