"""Measures what the GPU can do, with torch's own kernels."""

import statistics
from collections.abc import Callable
from itertools import pairwise

import torch

from ..interface import Limits
from .device import Device

_NUM_FLOATS, _SIDE = 1 << 27, 4096  # 512 MiB is past any GPU's caches


def measure(device: Device) -> Limits:
    """The arithmetic is a bfloat16 matrix product."""
    data = device.empty([_NUM_FLOATS], torch.float32).fill_(1)
    values = torch.arange(_SIDE**2, device=device.where).sin()  # a GPU is quicker on zeros than on real weights
    square = values.bfloat16().view(_SIDE, _SIDE)
    return Limits(data.nbytes / _seconds(device, data.sum), 2 * _SIDE**3 / _seconds(device, lambda: square @ square))


def _seconds(device: Device, work: Callable[[], object]) -> float:
    events = []
    for _ in range(10):
        work()
        events.append(device.mark())
    events[-1].synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events))) / 1e3
