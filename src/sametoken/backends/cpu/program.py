"""A program: kernel calls written down once, to be run many times without Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .kernels.dispatch import STEP_WORDS
from .memory import address_of


class Count:
    """A number of items that is set anew before each run."""

    def __init__(self, value: int = 0) -> None:
        self.cell = np.array([value], np.int64)

    @property
    def value(self) -> int:
        return int(self.cell[0])

    def set(self, value: int) -> None:
        self.cell[0] = value


@dataclass(frozen=True)
class Step:
    """A kernel over `count` items, cut into even blocks of at most `grain`, with `num_parts` tasks for each block."""

    entry: int
    arguments: Sequence[Any]  # integers, floats, and arrays for pointers
    count: Count
    grain: int = 1
    num_parts: int = 1
    scratch_floats: int = 0


class Program:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps  # they own the memory that the table points to
        self.table = np.zeros((len(steps), STEP_WORDS), np.int64)
        self.address = address_of(self.table)
        self.scratch_floats = max(step.scratch_floats for step in steps)
        for row, step in zip(self.table, steps, strict=True):
            words = [
                _word(value) for value in (step.entry, step.count.cell, step.grain, step.num_parts, *step.arguments)
            ]
            row[: len(words)] = words


def _word(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return address_of(value)
    return int(np.float64(value).view(np.int64)) if isinstance(value, float) else int(value)
