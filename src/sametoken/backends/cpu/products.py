"""The steps of a matrix product: first the inputs are staged, and then multiplied."""

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL, STAGED_PART
from ...kernels.cpu import mma_matmul, walk
from ...kernels.cpu.walk import ROWS_PER_TASK
from ..matrices.matrix import Matrix, Stack
from ..steps import Count, Step, Strided, grain_for
from .tuning.plans import Plan, plan_for, table_of

_SCRATCH_FLOATS = max(walk.SCRATCH_FLOATS, mma_matmul.SCRATCH_FLOATS)
_MIN_ROWS_PER_TASK = 24
_MAX_TASKS_PER_THREAD = 8  # that rows are cut for, since each run of rows reads the weights again


def products_of(stack: Stack, width: int, max_rows: int) -> list["Product"]:
    """The products that give the stack's first `width` outputs."""
    return [Product(matrix, outputs, max_rows) for matrix, outputs in stack.giving(width)]


class Product:
    def __init__(self, matrix: Matrix, outputs: range, max_rows: int, plan: Plan | None = None) -> None:
        """The matrix's first rows give these `outputs`. Without a `plan`, it follows the tuner's."""
        self._multiplier, self._plan = matrix.multiplier(), plan
        self._matrix, self.outputs, self._staging = matrix, outputs, matrix.staging()
        # An odd number of rows keeps the blocks out of each other's cache sets.
        self._block_floats = (max_rows | 1) * self._staging.layout.row_floats
        self.staging_floats = -(-matrix.num_inputs // self._staging.layout.block_inputs) * self._block_floats

    def stage_step(self, x: Strided, rows: NDArray[np.int32], count: Count, staged: NDArray[np.float32]) -> Step:
        """Stages `count` rows: those of `x` that `rows` names."""
        arguments = (rows, x, x.width, staged, self._block_floats, *self._staging.options)
        num_parts = -(-x.width // STAGED_PART)
        return Step(self._staging.kernel, arguments, count, grain_for(x.width // num_parts), num_parts)

    def multiply_step(self, staged: NDArray[np.float32], y: Strided, num_threads: int, num_shares: int = 1) -> Step:
        """`num_shares` such products keep the threads busy together."""
        return self.step_in_parts(staged, y, self.part_width(num_threads, num_shares=num_shares), num_threads)

    def part_width(self, num_threads: int, num_halves: int = 1, num_shares: int = 1) -> int:
        """With two halves, a task takes a part of each, so they must be whole parts."""
        width, split = len(self.outputs) // num_halves, self._plan_for(num_threads).split
        share = width * num_shares // (split.tasks_per_thread * num_threads)
        widths = range(PANEL, min(max(share, PANEL), split.max_part_width) + 1, PANEL)
        return max(each for each in widths if num_halves == 1 or width % each == 0)

    def step_in_parts(
        self, staged: NDArray[np.float32], y: Strided, part_width: int, num_threads: int, num_halves: int = 1
    ) -> Step:
        """A product with too few parts for the threads has its rows cut finer."""
        multiplier, data, plan = self._multiplier, self._matrix.data, self._plan_for(num_threads)
        width, target = len(self.outputs), y.from_column(self.outputs.start)
        arguments = (
            *(table_of(multiplier, plan.schedules), multiplier.side, data.strides[0], staged, self._block_floats),
            *(data, multiplier.depth, width, part_width, target),
        )
        num_parts = -(-width // part_width)
        num_tasks = min(plan.split.tasks_per_thread, _MAX_TASKS_PER_THREAD) * num_threads
        num_rows = 2 * ROWS_PER_TASK * num_parts // (num_halves * num_tasks)
        grain = min(max(num_rows, _MIN_ROWS_PER_TASK), ROWS_PER_TASK)
        return Step(walk.run_schedule, arguments, y.count, grain, num_parts, _SCRATCH_FLOATS)

    def _plan_for(self, num_threads: int) -> Plan:
        return self._plan or plan_for(self._multiplier, num_threads)


WEIGHTS_ARGUMENT = 5
"""Where the matrix's address is among the words of a `multiply_step`'s arguments."""
