"""Hands sampling metadata to the kernel and reads its answers. That read is a step's one wait for the GPU."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from ..batch import require
from ..sampling import ERRORS, SampledToken, SamplingMetadata, penalty_counts
from .device import Device
from .kernels import sampling
from .program import COMPILER_OPTIONS

_MAX_LANES, _LANES_PER_WARP = 4096, 256


def sample(device: Device, logits: torch.Tensor, batch: Sequence[SamplingMetadata]) -> list[SampledToken]:
    width = logits.shape[1]
    adjusted, masks, edits = _List(np.float32), _List(np.uint8), _List(np.float64)
    integers, floats, starts = [], [], [0]
    for metadata in batch:
        settings, scored = metadata.settings, metadata.scored_token
        require(0 <= metadata.row < len(logits) and 0 <= (scored or 0) < width, "a row of logits or a scored token")
        require(all(len(each) == width for each in (metadata.adjusted, metadata.allowed) if each is not None), "a mask")
        first_edit, num_top = edits.length // 3, min(settings.num_top_logprobs, width)
        edits.add(_edits(metadata, width))
        integers.append(
            (
                *(metadata.row * logits.stride(0), adjusted.add(metadata.adjusted), masks.add(metadata.allowed)),
                *(min(metadata.tail, width), first_edit, edits.length // 3, metadata.output_index, settings.noise_key),
                *(min(settings.top_k, width), -1 if scored is None else scored, settings.processed_logprobs),
                *(num_top, starts[-1]),
            )
        )
        penalties = (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty)
        floats.append((*penalties, settings.temperature, settings.top_p, settings.min_p))
        starts.append(starts[-1] + 2 + 2 * num_top)
    tasks = np.hstack([np.array(integers, np.int64), np.array(floats, np.float64).view(np.int64)])
    lanes = min(_MAX_LANES, max(_LANES_PER_WARP, next_power_of_2(width)))
    answers = device.send(np.full(starts[-1], -1, np.int32))
    sampling.sample[(len(batch),)](
        *(device.send(tasks), logits, adjusted.send(device), masks.send(device), edits.send(device)),
        *(device.empty((len(batch), width), torch.float32), answers, width, lanes),
        num_warps=lanes // _LANES_PER_WARP,
        **COMPILER_OPTIONS,
    )
    words = device.fetch(answers)
    ids, values = words[::2].tolist(), words[1::2].view(np.float32).tolist()
    return [_answer(ids[a // 2 : b // 2], values[a // 2 : b // 2]) for a, b in pairwise(starts)]


class _List:
    """Arrays laid end to end."""

    def __init__(self, dtype: type[np.generic]) -> None:
        self._dtype, self.length = dtype, 0
        self._parts: list[NDArray[Any]] = []

    def add(self, values: NDArray[Any] | None) -> int:
        """Where they start."""
        if values is None:
            return -1
        self._parts.append(values.ravel())
        self.length += values.size
        return self.length - values.size

    def send(self, device: Device) -> torch.Tensor:
        if not self.length:
            return device.empty([1], getattr(torch, self._dtype.__name__))
        return device.send(np.concatenate(self._parts, dtype=self._dtype))


def _edits(metadata: SamplingMetadata, width: int) -> NDArray[np.float64] | None:
    """No token comes twice, so that no two threads write one score. A draft's vocabulary may lack some."""
    bias = metadata.bias or {}
    if not (counts := dict.fromkeys(bias, -1) | penalty_counts(metadata)):
        return None
    require(min(counts) >= 0, "a token id")
    return np.array([(token, bias.get(token, 0), count) for token, count in counts.items() if token < width], float)


def _answer(ids: list[int], values: list[float]) -> SampledToken:
    top = [(token, value) for token, value in zip(ids[1:], values[1:], strict=True) if token >= 0]
    return SampledToken(ids[0], values[0], dict(sorted(top, key=lambda pair: -pair[1])), ERRORS.get(ids[0]))
