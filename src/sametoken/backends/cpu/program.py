"""A program: a table of kernel calls, written down once to be run many times without Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...kernels.cpu.dispatch import STEP_WORDS
from ...kernels.language.cpu.compile_queue import QUEUE
from ..steps import Step, as_words
from .memory import address_of


class Program:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps  # they own the memory that the table points to
        self.table = np.zeros((len(steps), STEP_WORDS), np.int64)
        self.address = address_of(self.table)
        self.scratch_floats = max(step.scratch_floats for step in steps)
        for row, step in zip(self.table, steps, strict=True):
            words = words_of((entry_of(step), step.count.cell, step.grain, step.num_parts, *step.arguments))
            row[: len(words)] = words
        self.pending = QUEUE.pending()
        """Kernels that it may call, and that were still being compiled when it was made."""


def entry_of(step: Step) -> int:
    return step.kernel.address(step.weights_type)


def words_of(arguments: Sequence[Any]) -> list[int]:
    return as_words(arguments, address_of)
