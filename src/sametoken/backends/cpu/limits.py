"""Measures what the machine can do, to set beside what the kernels do."""

import time

import numpy as np

from ...kernels.cpu import probes
from ...kernels.language.compiler import Kernel
from ...kernels.language.cpu.target import TILE_ROWS
from ...kernels.language.cpu.tiles import TILE_COLUMNS
from ..steps import Count, Step
from .memory import allocate
from .program import Program
from .thread_pool import ThreadPool

_NUM_FLOATS = 1 << 28  # 1 GiB: past any CPU's caches
_PATTERNS = ((1, 64), (1, 1024), (2, 64), (2, 128), (4, 64), (8, 64))  # streams a thread, floats prefetched ahead
_NUM_ROUNDS = 200_000
_NUM_PASSES = 3


class Probes:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        data = allocate(_NUM_FLOATS, np.float32)
        data[:] = 1
        num_parts = 16 * pool.num_threads
        part_floats = _NUM_FLOATS // num_parts // 1024 * 1024 - 384  # keeps the streams out of each other's cache sets
        steps = [
            Step(probes.read_memory, (data, part_floats, *pattern), Count(1), 1, num_parts, 16) for pattern in _PATTERNS
        ]
        self._reads, self._num_bytes = [Program([step]) for step in steps], 4 * part_floats * num_parts

    def bandwidths(self) -> list[float]:
        """Bytes a second, for each of several access patterns."""
        return [self._num_bytes / self._seconds(program) for program in self._reads]

    def flops(self) -> float:
        """Float32 operations a second, counting two for a fused multiply-add."""
        return self._peak(probes.multiply_add, 2)

    def integer_ops(self) -> float:
        """The same for products of bytes."""
        return self._peak(probes.dot_products, 8)

    def _peak(self, kernel: Kernel, operations_per_lane: int) -> float:
        """The best of a few passes."""
        num_lanes, num_parts = TILE_ROWS * TILE_COLUMNS, 32 * self._pool.num_threads
        arguments = (np.zeros(num_lanes, np.float32), _NUM_ROUNDS)
        program = Program([Step(kernel, arguments, Count(1), 1, num_parts, num_lanes)])
        seconds = min(self._seconds(program) for _ in range(_NUM_PASSES))
        return operations_per_lane * num_lanes * _NUM_ROUNDS * num_parts / seconds

    def _seconds(self, program: Program) -> float:
        start = time.perf_counter()
        self._pool.run(program)
        return time.perf_counter() - start


def sustained(bandwidths: list[list[float]]) -> float:
    """Over several calls of `Probes.bandwidths`: the median of the best pattern."""
    return float(np.median(bandwidths, axis=0).max())
