"""Makes one channel of several: their mean, or the loudest where they would cancel in it."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from .log_mel import SAMPLE_RATE

BLOCK = SAMPLE_RATE // 4  # samples for one decision
_HELD_BLOCKS = 4  # a choice outlasts the pauses between words
_LEAST_PERCENT = 70  # of the channels' energies that their sum has: 100 for unrelated sounds, more for a shared one
_CLEARLY_LOUDER = 2


def check_channel(channel: int, count: int) -> None:
    if channel >= count:
        raise ArgumentError(f"it has {count} channel{'s' * (count > 1)}, numbered from 0, and so no channel {channel}")


def mono(blocks: Iterator[NDArray[np.float32]], channel: int | None) -> Iterator[NDArray[np.float32]]:
    """Each block is [sample, channel]. FFmpeg's own mix would make equal channels louder than one of them."""
    chosen, num_held = channel or 0, 0
    for block in blocks:
        check_channel(chosen, block.shape[1])
        if channel is None and block.shape[1] > 1:
            energies, energy_of_sum = _energies(block)
            num_held = _HELD_BLOCKS if 100 * energy_of_sum < _LEAST_PERCENT * sum(energies) else num_held - 1
            if num_held <= 0:
                yield np.asarray(block.mean(axis=1, dtype=np.float64), np.float32)
                continue
            if max(energies) > _CLEARLY_LOUDER * energies[chosen]:
                chosen = energies.index(max(energies))
        yield np.array(block[:, chosen], np.float32)


def _energies(block: NDArray[np.float32]) -> tuple[list[int], int]:
    """Of each channel and of their sum, relative to the peak. They are integers, so no order of summing matters."""
    if not math.isfinite(peak := float(np.abs(block).max())):
        return [0] * block.shape[1], 0
    steps = np.rint(np.ldexp(block.astype(np.float64), 15 - math.frexp(peak)[1])).astype(np.int64)
    return np.square(steps).sum(axis=0).tolist(), int(np.square(steps.sum(axis=1)).sum())
