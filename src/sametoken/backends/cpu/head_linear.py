"""The step of a `HeadLinear`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.constants import PANEL
from ...kernels.cpu import fused, head_linear
from ...kernels.language.vectors import LANES
from .. import ops
from ..interface import Weights
from ..steps import Step, round_up, row_stride
from ..target import View
from .linear import call_of
from .products import WEIGHTS_ARGUMENT, Product

_ROWS_PER_TASK = 48  # whose inputs and outputs stay in a near cache, beside the head's weights


@dataclass
class HeadLinearLowering:
    op: ops.HeadLinear
    weights: Weights
    num_threads: int
    workspace_floats: int = 0

    def steps(self, view: View, workspace: None) -> Iterator[Step]:
        yield _step(self.op, view, self.weights, self.num_threads)


def _step(op: ops.HeadLinear, view: View, weights: Weights, num_threads: int) -> Step:
    (matrix,), x, y = weights[op.weight].matrices, view(op.x), view(op.out)
    num_inputs, num_appended = x.width // op.num_heads, op.appended.width // op.num_heads if op.appended else 0
    num_outputs = y.width // op.num_heads - num_appended
    product, rows = Product(matrix, range(num_outputs), _ROWS_PER_TASK), np.arange(_ROWS_PER_TASK, dtype=np.int32)
    # The kernel puts places in its scratch where these steps have `y` as their staged inputs and their sums.
    sums = replace(y, stride=row_stride(num_outputs))
    stage = product.stage_step(replace(x, width=num_inputs), rows, x.count, y.data)
    multiply = product.step_in_parts(y.data, sums, round_up(num_outputs, PANEL), num_threads)
    staged_offset = fused.ARGUMENT_FLOATS + round_up(max(stage.scratch_floats, multiply.scratch_floats), LANES)
    sums_offset = staged_offset + round_up(product.staging_floats, LANES)
    arguments = (
        *(*call_of(stage), stage.num_parts, *call_of(multiply), WEIGHTS_ARGUMENT, matrix.data.nbytes // op.num_heads),
        *(staged_offset, sums_offset, x, num_inputs, view(op.appended or op.x), num_appended, y, num_outputs),
    )
    scratch_floats = sums_offset + _ROWS_PER_TASK * sums.stride
    reaches = (*stage.arguments, *multiply.arguments)
    return Step(head_linear.multiply_head, arguments, y.count, _ROWS_PER_TASK, op.num_heads, scratch_floats, reaches)
