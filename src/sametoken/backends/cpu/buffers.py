"""Activations while a forward pass is recorded, and the memory that they share afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .memory import allocate
from .program import Count, Step


@dataclass(eq=False)
class Buffer:
    num_floats: int
    data: NDArray[np.float32] | None = None  # set by `place`


@dataclass(frozen=True)
class Rows:
    """A [count, width] tensor in a buffer. As a kernel's argument it stands for a pointer and a stride."""

    buffer: Buffer
    count: Count
    width: int
    stride: int
    offset: int = 0

    @property
    def data(self) -> NDArray[np.float32]:
        assert self.buffer.data is not None
        return self.buffer.data[self.offset :]

    def as_array(self) -> NDArray[np.float32]:
        """A view."""
        return np.ndarray((self.count.value, self.width), np.float32, self.data, strides=(4 * self.stride, 4))


def place(steps: Sequence[Step], result: Rows) -> list[Step]:
    """Give every buffer memory, reusing that of buffers which no later step reads, and resolve the arguments."""
    last_use = {value.buffer: step for step in steps for value in step.arguments if isinstance(value, Rows)}
    del last_use[result.buffer]
    free: dict[int, list[NDArray[np.float32]]] = defaultdict(list)
    placed = []
    for step in steps:
        buffers = dict.fromkeys(value.buffer for value in step.arguments if isinstance(value, Rows))
        for buffer in buffers:
            if buffer.data is None:
                spare = free[buffer.num_floats]
                buffer.data = spare.pop() if spare else allocate(buffer.num_floats, np.float32)
        arguments: list[Any] = []
        for value in step.arguments:
            arguments += (value.data, value.stride) if isinstance(value, Rows) else (value,)
        placed.append(replace(step, arguments=arguments))
        for buffer in buffers:
            if last_use.get(buffer) is step and buffer.data is not None:
                free[buffer.num_floats].append(buffer.data)
    return placed
