"""Measures what the machine can do at best, to set beside what the kernels do."""

import time

import numpy as np

from .kernels import probes
from .memory import allocate
from .program import Count, Program, Step
from .simd.target import TILE_ROWS
from .simd.tiles import TILE_COLUMNS
from .team import Team

_NUM_FLOATS = 1 << 28  # 1 GiB: past any CPU's caches
_PATTERNS = ((1, 64), (1, 1024), (2, 64), (2, 128), (4, 64), (8, 64))  # streams a thread, floats prefetched ahead
_NUM_ROUNDS = 200_000


def read_bandwidth(num_threads: int) -> float:
    """Bytes per second, with the best of several access patterns."""
    data = allocate(_NUM_FLOATS, np.float32)
    data[:] = 1
    num_parts = 16 * num_threads
    part_floats = _NUM_FLOATS // num_parts // 1024 * 1024 - 384  # keeps the streams out of each other's cache sets
    entry = probes.read_memory.address()
    steps = [Step(entry, (data, part_floats, *pattern), Count(1), 1, num_parts, 16) for pattern in _PATTERNS]
    return 4 * part_floats * num_parts / _shortest_seconds(steps * 3, num_threads)


def peak_flops(num_threads: int) -> float:
    """Float32 operations per second, counting two for a fused multiply-add."""
    tile_floats, num_parts = TILE_ROWS * TILE_COLUMNS, 32 * num_threads
    step = Step(probes.multiply_add.address(), (_NUM_ROUNDS,), Count(1), 1, num_parts, tile_floats)
    return 2 * tile_floats * _NUM_ROUNDS * num_parts / _shortest_seconds([step] * 4, num_threads)


def _shortest_seconds(steps: list[Step], num_threads: int) -> float:
    team, seconds = Team(num_threads), []
    try:
        for program in [Program([step]) for step in steps]:
            start = time.perf_counter()
            team.run(program)
            seconds.append(time.perf_counter() - start)
    finally:
        team.close()
    return min(seconds)
