"""Whole weights from a GPU, in their packed form: for the CPU to compute with, or for the disk cache."""

from dataclasses import replace

from ..cpu.memory import Arena
from ..matrices.matrix import Stack
from ..matrices.weights import PaddedVector
from ..steps import Array
from .device import Device

_SLICE_BYTES = 16 << 20


def download_weight(device: Device, weight: Stack | PaddedVector, arena: Arena) -> Stack | PaddedVector:
    def download(data: Array) -> Array:
        copy = arena.take(data.shape, data.dtype)
        step = _SLICE_BYTES // data.strides[0] + 1
        for first in range(0, len(data), step):
            copy[first : first + step] = device.download(data[first : first + step])
        return copy

    if isinstance(weight, PaddedVector):
        return replace(weight, data=download(weight.data))
    matrices = (replace(each, data=download(each.data)) for each in weight.matrices)  # type: ignore[type-var]
    return replace(weight, matrices=tuple(matrices))
