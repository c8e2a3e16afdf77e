"""A program: kernel calls written down once, to be run many times without Python."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .kernels.dispatch import STEP_WORDS
from .memory import address_of
from .simd.compile_queue import QUEUE
from .simd.compiler import Kernel

_FLOATS_PER_TASK = 8192  # less work than this is not worth handing to another thread


class Count:
    """A number of items that a program reads from memory, so that it can be set anew before each run."""

    def __init__(self, value: int = 0) -> None:
        self.cell = np.array([value], np.int64)

    @classmethod
    def at(cls, integers: NDArray[np.int32]) -> "Count":
        """A view of a batch's count. On a little-endian CPU, an int32 followed by a zero is an int64."""
        count = cls()
        count.cell = integers[:2].view(np.int64)
        return count

    @property
    def value(self) -> int:
        return int(self.cell[0])

    def set(self, value: int) -> None:
        self.cell[0] = value


@dataclass(frozen=True, eq=False)
class Strided:
    """A [count, width] tensor in memory. As a kernel's argument it stands for a pointer and a stride."""

    data: NDArray[np.float32]
    stride: int
    width: int
    count: Count
    max_rows: int

    def from_column(self, column: int) -> "Strided":
        return replace(self, data=self.data[column:], width=self.width - column)

    def as_array(self) -> NDArray[np.float32]:
        """A view."""
        return np.ndarray((self.count.value, self.width), np.float32, self.data, strides=(4 * self.stride, 4))


@dataclass(frozen=True)
class Step:
    """A kernel over `count` items, cut into even blocks of at most `grain`, with `num_parts` tasks for each block."""

    entry: int
    arguments: Sequence[Any]  # integers, floats, tensors, and arrays for pointers
    count: Count
    grain: int = 1
    num_parts: int = 1
    scratch_floats: int = 0
    reaches: Sequence[Any] = ()  # memory that it finds through an argument, which must live as long as it does


def by_row(kernel: Kernel, like: Strided, *arguments: Any) -> Step:
    """A kernel whose items are the rows of a tensor."""
    return Step(kernel.address(), arguments, like.count, grain_for(like.width))


def grain_for(floats_per_row: int) -> int:
    return max(1, _FLOATS_PER_TASK // floats_per_row)


class Program:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps  # they own the memory that the table points to
        self.pending = QUEUE.pending()
        """Kernels that it may call, and that were still being compiled when it was made."""
        self.table = np.zeros((len(steps), STEP_WORDS), np.int64)
        self.address = address_of(self.table)
        self.scratch_floats = max(step.scratch_floats for step in steps)
        for row, step in zip(self.table, steps, strict=True):
            words = as_words((step.entry, step.count.cell, step.grain, step.num_parts, *step.arguments))
            row[: len(words)] = words


def as_words(arguments: Sequence[Any]) -> list[int]:
    return [word for value in arguments for word in _words(value)]


def _words(value: Any) -> tuple[int, ...]:
    if isinstance(value, Strided):
        return address_of(value.data), value.stride
    if isinstance(value, np.ndarray):
        return (address_of(value),)
    return (int(np.float64(value).view(np.int64)) if isinstance(value, float) else int(value),)
