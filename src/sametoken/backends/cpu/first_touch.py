"""Memory for weights, placed near the threads that will read it.

A page goes to the NUMA node of the thread that first writes it, and that thread also waits while the system clears it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...kernels.cpu.touch import touch
from ..steps import Count, Step
from .memory import Arena
from .program import Program
from .thread_pool import ThreadPool

_MIN_BYTES = 1 << 20  # less is not worth waking a thread for


class SharedArena(Arena):
    """A matrix's first axis is its panels. As in its product, each thread starts on its own run of consecutive ones."""

    def __init__(self, pool: ThreadPool) -> None:
        super().__init__()
        self._pool = pool

    def take(self, shape: tuple[int, ...], dtype: DTypeLike, heights: Sequence[int] = ()) -> NDArray[Any]:
        data = super().take(shape, dtype)
        is_gated = len(heights) == 2 and heights[0] == heights[1]  # then a thread reads the same run of each half
        if data.ndim > 1 and data.nbytes >= _MIN_BYTES and self._pool.num_threads > 1:
            runs = filter(len, np.array_split(data, 1 + is_gated))
            steps = [Step(touch, (run.view(np.int32), data[0].nbytes // 4), Count(len(run))) for run in runs]
            self._pool.run(Program(steps))
        return data
