"""Whole weights from a GPU, in their packed form: for the CPU to compute with, or for the disk cache."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cpu.memory import Arena
from ..matrices.matrix import Stack
from ..matrices.weights import PaddedVector
from ..steps import Array
from .device import Device

_SLICE_BYTES = 16 << 20


class DeviceBytes:
    """Stands for an array of bytes that is downloaded a slice at a time, as NumPy comes to read it."""

    def __init__(self, device: Device, data: Array) -> None:
        self._device, self._data = device, data

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, part: slice) -> "DeviceBytes":
        return DeviceBytes(self._device, self._data[part])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[np.uint8]:
        return self._device.download(self._data)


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
