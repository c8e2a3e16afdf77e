"""The work that a graph is recorded from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .functions import Function
from .memory import DeviceArray, is_pinned

Array = DeviceArray | NDArray[Any]


@dataclass(frozen=True, slots=True)
class Launch:
    """Every parameter of a kernel has 8 bytes, and `words` are their signed 64-bit patterns.

    An address among them does not keep its memory alive. A grid with no blocks does nothing.
    """

    function: Function
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    words: Sequence[int]


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    """Copies all of `source` to the start of `target`. One of them may be a pinned array on the host."""

    source: Array
    target: Array


Command = Launch | Copy


def copy_addresses(source: Array, target: Array) -> tuple[int, int]:
    """Checks a copy that will run later, and returns where it reads and where it writes."""
    check_fit(source, target)
    if not isinstance(source, DeviceArray) and not isinstance(target, DeviceArray):
        raise ValueError("one side of a copy must be on the GPU")
    start, destination = _address(source), _address(target)
    if abs(start - destination) < source.nbytes:
        raise ValueError(f"the source and the target of a copy overlap: {source!r} and {target!r}")
    return start, destination


def check_fit(source: Array, target: Array) -> None:
    if source.nbytes > target.nbytes:
        raise ValueError(f"{source.nbytes} bytes cannot be copied into {target.nbytes}")
    if source.dtype != target.dtype and np.dtype(np.uint8) not in (source.dtype, target.dtype):
        raise ValueError(f"a copy cannot convert {source.dtype} to {target.dtype}")


def _address(array: Array) -> int:
    if isinstance(array, DeviceArray):
        return array.address
    if not (array.flags.c_contiguous and is_pinned(array)):
        raise ValueError("the host's side of a copy must be a contiguous part of an array from Device.pinned")
    return array.ctypes.data
