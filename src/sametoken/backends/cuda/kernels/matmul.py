"""The matrix product."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    count: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    y: tl.tensor,
    y_stride: int,
    weights: tl.tensor,
    bias: tl.tensor | None,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Inputs are rounded to the weights' type. Order: one program adds an output's terms, in ascending blocks."""
    num_rows = tl.load(count)
    if tl.program_id(0) * ROWS >= num_rows:
        return
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inputs = tl.arange(0, DEPTH)
    left = x + rows.to(tl.int64) * x_stride + inputs[None, :]
    right = weights + columns.to(tl.int64) * NUM_INPUTS + inputs[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, NUM_INPUTS, DEPTH):
        is_input = first + inputs < NUM_INPUTS
        a = tl.load(left + first, (rows < num_rows) & is_input[None, :], 0.0)
        b = tl.load(right + first, (columns < NUM_OUTPUTS) & is_input[:, None], 0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + columns, columns < NUM_OUTPUTS, 0.0)
    tl.store(y + rows.to(tl.int64) * y_stride + columns, total, (rows < num_rows) & (columns < NUM_OUTPUTS))
