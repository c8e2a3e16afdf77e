"""What a graph is lowered to: calls of kernels, which a CPU runs from a table and a GPU from a CUDA graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..kernels.constants import LANES, PANEL
from ..kernels.language.compiler import Kernel

_FLOATS_PER_TASK = 8192  # less work than this is not worth handing to another thread

Array: TypeAlias = Any
"""Memory that kernels reach: a NumPy array on the CPU, and a `DeviceArray` on a GPU. Both can be sliced and viewed."""


class BatchSize(NamedTuple):
    """Upper bounds, for which a GPU chooses its kernels and grids."""

    num_rows: int
    num_logit_rows: int
    num_sequences: int
    num_keys: int = 1 << 31  # of the longest sequence or encoder input


class Count:
    """A number of items that a program reads from memory, so that it can be set anew before each run."""

    def __init__(self, value: int = 0) -> None:
        self.cell: Array = np.array([value], np.int64)
        self.expected: Callable[[BatchSize], int] = lambda size: self.value
        """About the most that it is in such a batch. Only speed depends on that."""

    @classmethod
    def at(cls, integers: Array, expected: Callable[[BatchSize], int] = lambda size: size.num_rows) -> "Count":
        """A view of the first 64 bits of an array. Being little-endian, an int32 followed by a zero is an int64."""
        count = cls()
        count.cell, count.expected = integers[: 8 // integers.itemsize].view(np.int64), expected
        return count

    @property
    def value(self) -> int:
        return int(self.cell[0])

    def set(self, value: int) -> None:
        self.cell[0] = value


@dataclass(frozen=True, eq=False)
class Strided:
    """A [count, width] tensor in memory. As a kernel's argument it stands for a pointer and a stride."""

    data: Array
    stride: int
    width: int
    count: Count
    max_rows: int

    def from_column(self, column: int) -> "Strided":
        return replace(self, data=self.data[column:], width=self.width - column)

    def as_array(self) -> NDArray[np.float32]:
        """A view, on the CPU."""
        return np.ndarray((self.count.value, self.width), np.float32, self.data, strides=(4 * self.stride, 4))


@dataclass(frozen=True)
class Step:
    """A kernel over `count` items, cut into blocks of at most `grain`, with `num_parts` tasks for each block.

    Making one checks the arguments against the kernel's parameters. On a GPU, a NumPy array among them is a constant,
    which is copied there once, and only a `BlockKernel` takes more than one item in a task.
    """

    kernel: Kernel
    arguments: Sequence[Any]  # integers, floats, tensors, and arrays for pointers
    count: Count
    grain: int = 1
    num_parts: int = 1
    scratch_floats: int = 0
    reaches: Sequence[Any] = ()  # memory that it finds through an argument, which must live as long as it does
    num_iterations: int = 1  # of the kernel's `prange`, which is the most lane groups that are worth sharing a task
    suits: Callable[[BatchSize], bool] | None = None  # a GPU leaves it out of other batches, for a step that does
    weights_type: np.dtype[Any] | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights_type", self.kernel.check(flattened(self.arguments)))


def flattened(arguments: Sequence[Any]) -> list[Any]:
    """One value for each of a kernel's parameters."""
    return [
        each for value in arguments for each in ((value.data, value.stride) if type(value) is Strided else (value,))
    ]


def as_words(arguments: Sequence[Any], address_of: Callable[[Array], int]) -> list[int]:
    """The 64 bits of each."""

    def word(value: Any) -> int:
        if isinstance(value, float):
            return int(np.float64(value).view(np.int64))
        return address_of(value) if getattr(value, "shape", ()) else int(value)

    return list(map(word, flattened(arguments)))


def by_row(kernel: Kernel, like: Strided, *arguments: Any) -> Step:
    """A kernel whose items are the rows of a tensor."""
    return Step(kernel, arguments, like.count, grain_for(like.width), num_iterations=-(-like.width // LANES))


@functools.cache
def every_row(count: int) -> NDArray[np.int32]:
    """For a kernel that is told which rows to take."""
    return np.arange(count, dtype=np.int32)


def grain_for(floats_per_row: int) -> int:
    return max(1, _FLOATS_PER_TASK // floats_per_row)


def row_stride(width: int) -> int:
    """Kernels read and write whole vectors and panels past a row's width, from wherever a part of a stack starts."""
    return round_up(width, PANEL) + PANEL + LANES


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
