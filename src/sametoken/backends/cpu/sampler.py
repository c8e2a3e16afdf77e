"""Hands sampling metadata to the kernel and reads its answers."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...kernels import sampling
from ..batch import require
from ..sampling import ERRORS, SampledToken, SamplingMetadata, restricted
from ..steps import Count, Step, Strided, row_stride
from .memory import address_of, allocate
from .program import Program
from .thread_pool import ThreadPool

_MIN_PART_COLUMNS = 1024
_TASKS_PER_THREAD = 2
# Quicker than NumPy's conversion of records.
_TASK = struct.Struct("".join("d" if sampling.TASK[name].kind == "f" else "q" for name in sampling.TASK.names or ()))
_SIZES = struct.Struct(f"{1 + len(sampling.PHASES)}q")


class Sampler:
    """Samples from one tensor of logits. Its arrays and program last from call to call, and grow when they must."""

    def __init__(self, pool: ThreadPool, logits: Strided) -> None:
        self._logits, self._pool = logits, pool
        self._max_parts = min(max(logits.width // _MIN_PART_COLUMNS, 1), sampling.MAX_PARTS)
        self._sizes = np.zeros(1 + len(sampling.PHASES), np.int64)  # the parts of a row, then each phase's items
        self._max_shared_rows = min(pool.num_threads - 1, logits.max_rows) if self._max_parts > 1 else 0
        self._workspaces = allocate(self._max_shared_rows * sampling.workspace_floats(logits.width), np.float32)
        self._grow(0, 0)

    def sample(self, batch: Sequence[SamplingMetadata]) -> list[SampledToken]:
        logits, num_rows = self._logits, self._logits.count.value
        tokens: list[int] = []
        biases: list[tuple[int, list[float]]] = []
        records, padded_rows = [], []
        for metadata in batch:
            row, settings, output_index, history, bias, scored_token, adjusted, allowed, tail = metadata
            require(0 <= row < num_rows and 0 <= (scored_token or 0) < logits.width, "a row or a scored token")
            offset = adjusted_offset = row * logits.stride
            if adjusted is not None or allowed is not None or tail:
                padded_rows.append(np.zeros(logits.stride, np.float32))
                padded_rows[-1][: logits.width] = restricted(metadata, logits.as_array()[row])
                adjusted_offset = (address_of(padded_rows[-1]) - address_of(logits.data)) // 4
            history_start = len(tokens)
            tokens += history if settings.has_penalties else ()
            bias_start = len(tokens)
            if bias:
                tokens += bias
                biases.append((bias_start, list(bias.values())))
            top_start = len(tokens)
            tokens += [0] * min(settings.num_top_logprobs, logits.width)
            records.append(
                (
                    *(offset, adjusted_offset, output_index, -1 if scored_token is None else scored_token),
                    *(settings.noise_key, min(settings.top_k, logits.width), settings.processed_logprobs),
                    *(history_start, bias_start, bias_start, top_start),
                    *(settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty),
                    *(settings.temperature, settings.top_p, settings.min_p, top_start, len(tokens), 0, 0.0),
                )
            )
        if len(records) > len(self._tasks) or len(tokens) > len(self._ids):
            self._grow(max(2 * len(records), len(self._tasks)), max(2 * len(tokens), len(self._ids)))
        if tokens:
            require(min(tokens) >= 0, "a token id")
            self._ids[: len(tokens)] = tokens
        for start, amounts in biases:
            self._values[start : start + len(amounts)] = amounts
        for index, record in enumerate(records):
            _TASK.pack_into(self._task_bytes, index * _TASK.size, *record)
        self._share_out(batch)
        self._pool.run(self._program)
        answered = _TASK.iter_unpack(self._task_bytes[: len(records) * _TASK.size])
        return [self._answer(*record[-4:]) for record in answered]

    def _share_out(self, batch: Sequence[SamplingMetadata]) -> None:
        """Rows are cut into parts only if they are too few to keep the threads busy."""
        num_rows, num_parts = len(batch), 1
        counts = [num_rows, 0, 0, 0, 0]
        if 0 < num_rows <= self._max_shared_rows:
            num_parts = min(_TASKS_PER_THREAD * self._pool.num_threads // num_rows, self._max_parts)
            drawn = [metadata.settings for metadata in batch if metadata.settings.temperature > 0]
            has_cuts, num_items = any(each.top_k or each.top_p < 1 for each in drawn), num_rows * num_parts
            counts = [num_items, num_items, num_rows if has_cuts else 0, num_items if drawn else 0, num_rows]
        _SIZES.pack_into(self._sizes.data, 0, num_parts, *counts)

    def _answer(self, start: int, stop: int, token: int, logprob: float) -> SampledToken:
        if start == stop:
            return SampledToken(token, logprob, {}, ERRORS.get(token))
        top = zip(self._ids[start:stop].tolist(), self._values[start:stop].tolist(), strict=True)
        return SampledToken(token, logprob, dict(sorted(top, key=lambda pair: -pair[1])), ERRORS.get(token))

    def _grow(self, num_tasks: int, num_tokens: int) -> None:
        self._tasks = np.zeros(num_tasks, sampling.TASK)
        self._task_bytes = self._tasks.view(np.uint8).data
        self._ids, self._values = np.zeros(num_tokens, np.int32), np.zeros(num_tokens)
        arguments = (self._tasks, self._logits.data, self._logits.width, self._ids, self._values)
        sharing = (self._workspaces, sampling.workspace_floats(self._logits.width), self._sizes)
        scratch = sampling.scratch_floats(self._logits.width)
        counts = [Count.at(self._sizes[1 + phase :]) for phase in sampling.PHASES]
        self._program = Program(
            [
                Step(sampling.sample, (*arguments, *sharing, phase), count, scratch_floats=scratch)
                for phase, count in enumerate(counts)
            ]
        )


def sample_row(logits: NDArray[np.float32], metadata: SamplingMetadata) -> SampledToken:
    """From logits that no pass computed."""
    data = np.zeros(row_stride(len(logits)), np.float32)
    data[: len(logits)] = logits
    return Sampler(ThreadPool(1), Strided(data, len(data), len(logits), Count(1), 1)).sample([metadata])[0]
