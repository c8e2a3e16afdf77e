"""Times products with weights of one type, as a model meets them: each comes from memory, and none from a cache."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from ....kernels.constants import PANEL
from ....kernels.cpu.dispatch import ARGUMENTS
from ....kernels.cpu.walk import ROWS_PER_TASK
from ...matrices.matrix import Matrix
from ...steps import Count, Strided, row_stride
from ..first_touch import SharedArena
from ..memory import address_of, allocate
from ..products import WEIGHTS_ARGUMENT, Product
from ..program import Program
from ..thread_pool import ThreadPool
from .candidates import RANGES, Schedule, Split
from .plans import Plan
from .race import Trial

DEPTH = 4096
# For each thread: the outputs of a product at least, and in a layer of a model that suits so many threads.
_MIN_OUTPUTS, _LAYER_OUTPUTS = 128, 1024
WIDE_PARTS = Split(1, 128)
"""It cuts even the least trial into parts as wide as a layer's, which have room for several streams."""

_TRIAL_SECONDS = 5e-4
_MAX_SAMPLE_SHARE = 1 / 4  # of one trial


class Size(NamedTuple):
    """Of a trial: a few products, one after the other."""

    num_rows: int
    width: int
    num_products: int


def sample_bytes(num_threads: int) -> int:
    """Past the caches of nearly every CPU."""
    return max(256, 16 * num_threads) << 20


class Trials:
    def __init__(self, like: Matrix, pool: ThreadPool) -> None:
        sample = like.sample(DEPTH, pool)
        self._pool, self._panel_bytes, self._next_panel = pool, int(sample.data[0].nbytes), 0
        num_copies = sample_bytes(pool.num_threads) // sample.data.nbytes
        data = SharedArena(pool).take((num_copies * len(sample.data), *sample.data.shape[1:]), sample.data.dtype)
        data.reshape(num_copies, *sample.data.shape)[:] = sample.data
        self._matrix = dataclasses.replace(sample, data=data)  # type: ignore[type-var]
        self.multiplier = self._matrix.multiplier()

        values = np.random.default_rng(0).standard_normal(ROWS_PER_TASK * row_stride(DEPTH), np.float32)
        x = Strided(values, row_stride(DEPTH), DEPTH, Count(ROWS_PER_TASK), ROWS_PER_TASK)
        product = Product(self._matrix, range(PANEL), ROWS_PER_TASK)
        self._staged = allocate(product.staging_floats, np.float32)
        pool.run(Program([product.stage_step(x, np.arange(ROWS_PER_TASK, dtype=np.int32), x.count, self._staged)]))
        self._outputs = allocate(ROWS_PER_TASK * row_stride(_LAYER_OUTPUTS * pool.num_threads), np.float32)

    def size_for(self, num_rows: int, schedule: Schedule) -> Size:
        """Enough to time well, and no more, on a machine of any speed."""
        least = Size(num_rows, min(_MIN_OUTPUTS * self._pool.num_threads, len(self._matrix.data) // 2 * PANEL), 1)
        trial, most = self.of(least, schedule, WIDE_PARTS), len(self._matrix.data) * PANEL * _MAX_SAMPLE_SHARE
        count = max(1, int(min(_TRIAL_SECONDS / min(trial(), trial()), most / least.width)))
        in_each = min(count, _LAYER_OUTPUTS // _MIN_OUTPUTS)
        return Size(num_rows, least.width * in_each, count // in_each)

    def layer(self, num_rows: int) -> Size:
        """One whole product, whose last tasks count as they do in a model."""
        return Size(num_rows, min(_LAYER_OUTPUTS * self._pool.num_threads, len(self._matrix.data) // 2 * PANEL), 1)

    def of(self, size: Size, schedule: Schedule, split: Split) -> Trial:
        num_rows, width, num_products = size
        product = Product(self._matrix, range(width), ROWS_PER_TASK, Plan((schedule,) * len(RANGES), split))
        y = Strided(self._outputs, row_stride(width), width, Count(num_rows), ROWS_PER_TASK)
        program = Program([product.multiply_step(self._staged, y, self._pool.num_threads)] * num_products)
        offsets = address_of(self._matrix.data) + np.arange(num_products) * (width // PANEL * self._panel_bytes)

        def trial() -> float:
            program.table[:, ARGUMENTS + WEIGHTS_ARGUMENT] = offsets + self._take(num_products * width // PANEL)
            start = time.perf_counter()
            self._pool.run(program)
            return time.perf_counter() - start

        return trial

    def agree(self, num_rows: int, *schedules: Schedule) -> bool:
        """Whether they give the same bits."""
        next_panel, size, results = self._next_panel, Size(num_rows, WIDE_PARTS.max_part_width, 1), set()
        outputs = self._outputs[: num_rows * row_stride(size.width)]
        for schedule in schedules:
            self._next_panel, outputs[:] = 0, 0
            self.of(size, schedule, WIDE_PARTS)()
            results.add(outputs.tobytes())
        self._next_panel = next_panel
        return len(results) == 1

    def _take(self, num_panels: int) -> int:
        """The offset of the panels that have gone unread for the longest."""
        first = self._next_panel if self._next_panel + num_panels <= len(self._matrix.data) else 0
        self._next_panel = first + num_panels
        return first * self._panel_bytes
