"""Operations on one row at a time. Each tensor is a pointer and the stride between its rows.

A store of a whole vector may spill into the padding at the end of a row. Within a row, `store_run` ends each run.
"""

import numpy as np

from .functions import cos_sin, gelu, gelu_tanh, log, maximum, sigmoid, silu, tanh
from .language.compiler import Kernel
from .language.loops import prange
from .language.overlap import burst, burst_size, float_registers, vectors_in_bursts
from .language.pointers import Floats, Ints
from .language.primitive import inline
from .language.sharing import Share, group_share, lane_share, outer_prange, shared_range, store_run, store_scalar
from .language.vectors import (
    LANES,
    Vec,
    fma,
    lane_numbers,
    lane_sum,
    load,
    select,
    splat,
    square_root,
    store_private,
)
from .reductions import load_or, row_sum

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "square", "log10", "sigmoid", "tanh", "relu2")
_SILU, _GELU, _GELU_TANH, _RELU, _SQUARE, _LOG10, _SIGMOID, _TANH, _RELU2 = range(9)
_LOG10_E = 0.4342944819032518
_SQUARES_BURST = 32
NORM_BURST = 8  # vectors that a lane group writes. With fewer, more groups would repeat the statistics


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


@inline
def apply_activation(kind: int, x: Vec) -> Vec:
    if kind == _SILU:
        return silu(x)
    if kind == _GELU:
        return gelu(x)
    if kind == _SQUARE:
        return x * x
    if kind == _SIGMOID:
        return sigmoid(x)
    if kind == _TANH:
        return tanh(x)
    if kind == _LOG10:
        return log(maximum(x, splat(1e-10))) * _LOG10_E
    if kind == _GELU_TANH:
        return gelu_tanh(x)
    rectified = maximum(splat(0.0), x)
    return rectified * rectified if kind == _RELU2 else rectified


@Kernel
def activate(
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
    kind: int,
    has_factor: int,
) -> None:
    for row in range(start, stop):
        for k in prange(0, width, LANES):
            values = load(x + (row * x_stride + k))
            factors = load(factor + (row * factor_stride + k)) if has_factor else values  # early, so the loads overlap
            result = apply_activation(kind, values)
            store_private(y + (row * y_stride + k), result * factors if has_factor else result)


@inline
def row_statistics(source: Floats, width: int, centered: int, epsilon: float) -> tuple[Vec, Vec]:
    """The mean and the inverse of the deviation. Order: as in `reductions`, the squares by fused multiply-add."""
    mean = splat(row_sum(source, width)) / width if centered else splat(0.0)
    squares = splat(0.0)
    for k in vectors_in_bursts(_SQUARES_BURST, width):
        deviation = select(lane_numbers() < width - k, load_or(source, k, width, 0.0) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    return mean, 1.0 / square_root(splat(lane_sum(squares)) / width + epsilon)


@inline
def normalized(source: Floats, k: int, statistics: tuple[Vec, Vec], weight: Floats, bias: Floats, has_bias: int) -> Vec:
    """The 16 columns from `k` on."""
    mean, inverse = statistics
    biases = load(bias + k) if has_bias else splat(0.0)
    result = (load(source + k) - mean) * inverse * load(weight + k)
    return result + biases if has_bias else result


@inline
def normalize_row(
    source: Floats,
    target: Floats,
    width: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    centered: int,
    epsilon: float,
    share: Share,
) -> None:
    """Each lane group that has a share of the columns computes the statistics for itself."""
    statistics, results = row_statistics(source, width, centered, epsilon), float_registers(NORM_BURST)
    last = (width - 1) // LANES * LANES
    for first in shared_range(share, 0, width, burst_size(NORM_BURST) * LANES):
        for index in burst(NORM_BURST):
            k = min(first + index * LANES, last) if index else first
            results[index] = normalized(source, k, statistics, weight, bias, has_bias)
        for index in burst(NORM_BURST):
            store_run(target + (first + index * LANES), results[index], width - first - index * LANES)


@Kernel
def normalize(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    num_groups: int,
    width: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    centered: int,
    epsilon: float,
) -> None:
    """Normalise each group of `width` floats."""
    groups, share = outer_prange(num_groups)
    for row in range(start, stop):
        for group in groups:
            source, target = x + (row * x_stride + group * width), y + (row * y_stride + group * width)
            normalize_row(source, target, width, weight, bias, has_bias, centered, epsilon, share)


@Kernel
def rope_angles(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    positions: Ints,
    frequencies: Floats,
    num_pairs: int,
    y: Floats,
    stride: int,
    factor: float,
) -> None:
    """Each row's cosines, then its sines. The angle is rounded to float32 first, as it was in training."""
    (group, num_groups), (lane, num_lanes) = group_share(), lane_share()
    for row in range(start, stop):
        for pair in shared_range((group * num_lanes + lane, num_groups * num_lanes), 0, num_pairs, 1):
            angle = np.float32(positions[row]) * frequencies[pair]
            cos, sin = cos_sin(np.float64(angle))
            store_scalar(y + (row * stride + pair), cos * factor)
            store_scalar(y + (row * stride + num_pairs + pair), sin * factor)


@Kernel
def rope(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    angles: Floats,
    angles_stride: int,
    y: Floats,
    y_stride: int,
    num_heads: int,
    head_dim: int,
    num_pairs: int,
) -> None:
    heads, share = outer_prange(num_heads)
    for row in range(start, stop):
        cosines = angles + row * angles_stride
        for head in heads:
            source, target = x + (row * x_stride + head * head_dim), y + (row * y_stride + head * head_dim)
            second, sines = source + num_pairs, cosines + num_pairs
            for k in shared_range(share, 0, num_pairs, LANES):
                turned = load(source + k) * load(cosines + k) - load(second + k) * load(sines + k)
                store_run(target + k, turned, num_pairs - k)
            for k in shared_range(share, 0, num_pairs, LANES):
                turned = load(second + k) * load(cosines + k) + load(source + k) * load(sines + k)
                store_run(target + (num_pairs + k), turned, num_pairs - k)
            for k in shared_range(share, 2 * num_pairs, head_dim, LANES):
                store_run(target + k, load(source + k), head_dim - k)
