"""Arrays in a GPU's memory, and page-locked arrays on the host that the GPU copies to and from by itself."""

import gc
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...utils.machine import format_bytes
from .driver import Context, OutOfMemoryError, call, cu


class DeviceArray:
    """A contiguous view of a GPU's memory. The memory is freed with its last view."""

    __slots__ = ("_allocation", "address", "dtype", "nbytes", "shape")

    def __init__(self, allocation: object, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._allocation, self.address, self.shape, self.dtype = allocation, address, shape, dtype
        self.nbytes: int = math.prod(shape) * dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes, as in NumPy."""
        return tuple(math.prod(self.shape[axis + 1 :]) * self.itemsize for axis in range(self.ndim))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray({self.address:#x}, {self.shape}, {self.dtype})"

    def __getitem__(self, rows: slice) -> "DeviceArray":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"a DeviceArray takes only a slice of its first axis with step 1, not {rows!r}")
        start, stop, _ = rows.indices(self.shape[0])
        rest = self.shape[1:]
        address = self.address + start * math.prod(rest) * self.dtype.itemsize
        return DeviceArray(self._allocation, address, (max(stop - start, 0), *rest), self.dtype)

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bytes as another type. The last axis takes up a change of size."""
        dtype, shape = np.dtype(dtype), self.shape
        if dtype.itemsize != self.itemsize:
            if not shape or shape[-1] * self.itemsize % dtype.itemsize:
                raise ValueError(f"the last axis of {self!r} is not a whole number of {dtype}")
            shape = (*shape[:-1], shape[-1] * self.itemsize // dtype.itemsize)
        return DeviceArray(self._allocation, self.address, shape, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> "DeviceArray":
        """One length may be -1."""
        lengths = tuple(length for part in shape for length in _as_shape(part))
        if lengths.count(-1) == 1 and (known := -math.prod(lengths)) > 0:
            lengths = tuple(self.size // known if length == -1 else length for length in lengths)
        if math.prod(lengths) != self.size or min(lengths, default=0) < 0:
            raise ValueError(f"{self!r} cannot take the shape {shape}")
        return DeviceArray(self._allocation, self.address, lengths, self.dtype)


class _Allocation:
    def __init__(self, context: Context, allocate: Callable[[], Any], free: Callable[[int], Any]) -> None:
        with context:
            try:
                self.address = int(allocate())
            except OutOfMemoryError:
                gc.collect()  # an engine that is no longer used may still hold memory through a cycle
                self.address = int(allocate())
        context.release_with(self, _free_when_idle, free, self.address)


class _PinnedAllocation(_Allocation):
    __array_interface__: dict[str, Any]


def _free_when_idle(free: Callable[[int], Any], address: int) -> None:
    """Queued work may still use the memory, and the driver does not promise to wait for it."""
    call(cu.cuCtxSynchronize)
    call(free, address)


def empty_on_device(context: Context, shape: int | Sequence[int], dtype: DTypeLike) -> DeviceArray:
    shape, dtype = _as_shape(shape), np.dtype(dtype)
    num_bytes = _num_bytes(shape, dtype)
    try:
        allocation = _Allocation(context, lambda: call(cu.cuMemAlloc, num_bytes), cu.cuMemFree)
    except OutOfMemoryError:
        raise OutOfMemoryError(
            f"the GPU has no room for {format_bytes(num_bytes)} more, as {format_bytes(free_bytes(context))} is free."
            " Lower cache_tokens or max_num_batched_tokens, quantise the model, or free some of the GPU's memory"
        ) from None
    return DeviceArray(allocation, allocation.address, shape, dtype)


def pinned_zeros(context: Context, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    shape, dtype = _as_shape(shape), np.dtype(dtype)
    num_bytes, flags = _num_bytes(shape, dtype), cu.CU_MEMHOSTALLOC_PORTABLE
    try:
        allocation = _PinnedAllocation(context, lambda: call(cu.cuMemHostAlloc, num_bytes, flags), cu.cuMemFreeHost)
    except OutOfMemoryError:
        raise OutOfMemoryError(
            f"the host cannot lock {format_bytes(num_bytes)} more for transfers to the GPU."
            " Lower max_num_batched_tokens, or free some memory"
        ) from None
    data = (allocation.address, False)
    allocation.__array_interface__ = {"version": 3, "shape": (num_bytes,), "typestr": "|u1", "data": data}
    raw = np.asarray(allocation)
    raw.fill(0)
    return np.ndarray(shape, dtype, raw)


def is_pinned(array: NDArray[Any]) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, _PinnedAllocation)


def free_bytes(context: Context) -> int:
    with context:
        return int(call(cu.cuMemGetInfo)[0])


def _as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))


def _num_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """At least 1, since the driver refuses to allocate nothing."""
    if min(shape, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {shape}")
    return max(math.prod(shape) * dtype.itemsize, 1)
