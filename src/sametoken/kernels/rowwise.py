"""Sums, products and copies of rows. Each tensor is a pointer and the stride between its rows.

A store of a whole vector may spill into the padding at the end of a row. Within a row, `store_run` ends each run.
"""

from .language.compiler import Kernel
from .language.partial import store_run
from .language.pointers import Floats, Ints
from .language.sharing import prange
from .language.vectors import (
    LANES,
    load,
    splat,
    store_private,
)


@Kernel
def add(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    a: Floats,
    a_stride: int,
    b: Floats,
    b_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        for k in prange(0, width, LANES):
            store_private(y + (row * y_stride + k), load(a + (row * a_stride + k)) + load(b + (row * b_stride + k)))


@Kernel
def scale(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    factor: float,
) -> None:
    for row in range(start, stop):
        for k in prange(0, width, LANES):
            store_private(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factor)


@Kernel
def multiply(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    factor: Floats,
    factor_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    is_column: int,
) -> None:
    for row in range(start, stop):
        for k in prange(0, width, LANES):
            factors = splat(factor[row * factor_stride]) if is_column else load(factor + (row * factor_stride + k))
            store_private(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factors)


@Kernel
def scale_by_position(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    positions: Ints,
    period: int,
    factors: Floats,
) -> None:
    for row in range(start, stop):
        factor = factors[positions[row] // period]
        for k in prange(0, width, LANES):
            store_private(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factor)


@Kernel
def gather(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    rows: Ints,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        source = x + rows[row] * x_stride
        for k in prange(0, width, LANES):
            store_private(y + (row * y_stride + k), load(source + k))


@Kernel
def concat(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    a: Floats,
    a_stride: int,
    b: Floats,
    b_stride: int,
    y: Floats,
    y_stride: int,
    a_width: int,
    b_width: int,
) -> None:
    for row in range(start, stop):
        for k in prange(0, a_width, LANES):
            store_run(y + (row * y_stride + k), load(a + (row * a_stride + k)), a_width - k)
        for k in prange(0, b_width, LANES):
            store_private(y + (row * y_stride + a_width + k), load(b + (row * b_stride + k)))


@Kernel
def im2col(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    num_inputs: int,
    step: int,
) -> None:
    for row in range(start, stop):
        for place in range(3):
            source = row * step + place - 1
            for k in prange(0, width, LANES):
                values = load(x + (source * x_stride + k)) if 0 <= source < num_inputs else splat(0.0)
                store_run(y + (row * y_stride + place * width + k), values, width - k)
