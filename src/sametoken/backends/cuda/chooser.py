"""Hands choices to the sampling kernel and reads its answers. That read is a step's one wait for the GPU."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from ..choice import ERRORS, Choice, Pick
from ..ragged import require
from .batch import Logits
from .device import Device
from .kernels import sampling
from .program import COMPILER_OPTIONS

_MAX_LANES, _LANES_PER_WARP = 4096, 256


def choose(device: Device, logits: Logits, choices: Sequence[Choice]) -> list[Pick]:
    width = logits.rows.shape[1]
    adjusted, masks, edits = _List(np.float32), _List(np.uint8), _List(np.float64)
    integers, floats, starts = [], [], [0]
    for choice in choices:
        policy, scored = choice.policy, choice.scored_token
        require(0 <= choice.row < logits.num_rows and 0 <= (scored or 0) < width, "a row of logits or a scored token")
        require(all(len(each) == width for each in (choice.adjusted, choice.allowed) if each is not None), "a mask")
        first_edit, num_top = edits.length // 3, min(policy.num_top_logprobs, width)
        edits.add(_edits(choice, width))
        integers.append(
            (
                *(choice.row * logits.rows.stride(0), adjusted.add(choice.adjusted), masks.add(choice.allowed)),
                *(min(choice.tail, width), first_edit, edits.length // 3, choice.output_index, policy.noise_key),
                *(min(policy.top_k, width), -1 if scored is None else scored, policy.processed_logprobs),
                *(num_top, starts[-1]),
            )
        )
        penalties = (policy.repetition_penalty, policy.presence_penalty, policy.frequency_penalty)
        floats.append((*penalties, policy.temperature, policy.top_p, policy.min_p))
        starts.append(starts[-1] + 2 + 2 * num_top)
    tasks = np.hstack([np.array(integers, np.int64), np.array(floats, np.float64).view(np.int64)])
    lanes = min(_MAX_LANES, max(_LANES_PER_WARP, next_power_of_2(width)))
    answers = device.send(np.full(starts[-1], -1, np.int32))
    sampling.choose[(len(choices),)](
        *(device.send(tasks), logits.rows, adjusted.send(device), masks.send(device), edits.send(device)),
        *(device.empty((len(choices), width), torch.float32), answers, width, lanes),
        num_warps=lanes // _LANES_PER_WARP,
        **COMPILER_OPTIONS,
    )
    words = device.fetch(answers)
    ids, values = words[::2].tolist(), words[1::2].view(np.float32).tolist()
    return [_pick(ids[a // 2 : b // 2], values[a // 2 : b // 2]) for a, b in pairwise(starts)]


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


def _edits(choice: Choice, width: int) -> NDArray[np.float64] | None:
    """No token comes twice, so that no two threads write one score. A draft's vocabulary may lack some."""
    history, bias = choice.history if choice.policy.has_penalties else (), choice.bias or {}
    if not history and not bias:
        return None
    counts = dict.fromkeys(bias, -1) | dict.fromkeys(history, 0)
    counts |= Counter(history[max(0, len(history) - choice.output_index) :])
    require(min(counts) >= 0, "a token id")
    return np.array([(token, bias.get(token, 0), count) for token, count in counts.items() if token < width], float)


def _pick(ids: list[int], values: list[float]) -> Pick:
    top = [(token, value) for token, value in zip(ids[1:], values[1:], strict=True) if token >= 0]
    return Pick(ids[0], values[0], dict(sorted(top, key=lambda pair: -pair[1])), ERRORS.get(ids[0]))
