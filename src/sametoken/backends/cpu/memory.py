"""Memory for kernels: aligned, zeroed, and not resident until it is touched."""

import contextlib
import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...errors import ResourceError
from ..steps import round_up

_ARENA_BYTES = 256 << 20
_LINE_BYTES = 64
_PROC = Path("/proc")
_NEVER_OVERCOMMIT = "2"


def allocate(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """A flat array in a mapping of its own, on huge pages where the system offers them."""
    num_bytes = max(count, 1) * np.dtype(dtype).itemsize
    try:
        if sys.platform == "win32":
            mapping = mmap.mmap(-1, num_bytes)
        else:
            mapping = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ResourceError(f"out of memory: the system refused {num_bytes / 1e9:.2f} GB more ({error})") from error
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype, count)


def reservable_bytes() -> int:
    """How much more `allocate` can map. Untouched memory is free on macOS and by default on Linux, but not everywhere.

    Windows, and Linux without overcommit, count all of a mapping against memory and swap.
    """
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        return int(status[4]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else sys.maxsize  # AvailPageFile
    if sys.platform == "linux":
        return max(0, _uncommitted_bytes())
    return sys.maxsize


def _uncommitted_bytes() -> int:
    with contextlib.suppress(OSError, ValueError):
        if (_PROC / "sys/vm/overcommit_memory").read_text().strip() == _NEVER_OVERCOMMIT:
            words = (_PROC / "meminfo").read_text().split()
            limit_kib, used_kib = (int(words[words.index(name) + 1]) for name in ("CommitLimit:", "Committed_AS:"))
            return 1024 * (limit_kib - used_kib)
    return sys.maxsize


class Arena:
    """Lays arrays end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._free = self._before = np.empty(0, np.uint8)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike, heights: Sequence[int] = ()) -> NDArray[Any]:
        """`heights` are those of the matrices that are stacked in it."""
        num_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        if num_bytes + _LINE_BYTES > len(self._free):  # a kernel may read one vector past the end
            self._free = allocate(max(num_bytes + _LINE_BYTES, _ARENA_BYTES), np.uint8)
        self._before = self._free
        taken, self._free = self._free[:num_bytes], self._free[round_up(num_bytes, _LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)

    def give_back(self, array: NDArray[Any]) -> None:
        """If it is the last that was taken, its memory is used again."""
        if address_of(array) == address_of(self._before):
            array[:], self._free = 0, self._before


def address_of(array: NDArray[Any]) -> int:
    return array.ctypes.data
