"""Operations on one row at a time. Each tensor is a pointer and the stride between its rows."""

import numpy as np

from .functions import cos_sin, gelu, gelu_tanh, log, maximum, sigmoid, silu, tanh
from .language.compiler import Kernel
from .language.pointers import Floats, Ints
from .language.primitive import inline
from .language.vectors import LANES, Vec, fma, lane_numbers, lane_sum, load, select, splat, square_root, store
from .reductions import row_sum

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "square", "log10", "sigmoid", "tanh", "relu2")
_SILU, _GELU, _GELU_TANH, _RELU, _SQUARE, _LOG10, _SIGMOID, _TANH, _RELU2 = range(9)
_LOG10_E = 0.4342944819032518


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
        for k in range(0, width, LANES):
            store(y + (row * y_stride + k), load(a + (row * a_stride + k)) + load(b + (row * b_stride + k)))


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
        for k in range(0, width, LANES):
            store(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factor)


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
        for k in range(0, width, LANES):
            factors = splat(factor[row * factor_stride]) if is_column else load(factor + (row * factor_stride + k))
            store(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factors)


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
        for k in range(0, width, LANES):
            store(y + (row * y_stride + k), load(x + (row * x_stride + k)) * factors[positions[row] // period])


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
        for k in range(0, width, LANES):
            store(y + (row * y_stride + k), load(x + (rows[row] * x_stride + k)))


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
    """Each copy may spill over its end, and the next one mends that."""
    for row in range(start, stop):
        for place in range(3):
            source = row * step + place - 1
            for k in range(0, width, LANES):
                values = load(x + (source * x_stride + k)) if 0 <= source < num_inputs else splat(0.0)
                store(y + (row * y_stride + place * width + k), values)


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
        for k in range(0, width, LANES):
            result = apply_activation(kind, load(x + (row * x_stride + k)))
            if has_factor:
                result = result * load(factor + (row * factor_stride + k))
            store(y + (row * y_stride + k), result)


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
) -> None:
    """Order: as in `reductions`, the squares by fused multiply-add."""
    mean = splat(row_sum(source, width)) / width if centered else splat(0.0)
    squares = splat(0.0)
    for k in range(0, width, LANES):
        deviation = select(lane_numbers() < width - k, load(source + k) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    inverse = 1.0 / square_root(splat(lane_sum(squares)) / width + epsilon)
    for k in range(0, width, LANES):
        result = (load(source + k) - mean) * inverse * load(weight + k)
        store(target + k, result + load(bias + k) if has_bias else result)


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
    for row in range(start, stop):
        for group in range(num_groups):
            source, target = x + (row * x_stride + group * width), y + (row * y_stride + group * width)
            normalize_row(source, target, width, weight, bias, has_bias, centered, epsilon)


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
    for row in range(start, stop):
        for pair in range(num_pairs):
            angle = np.float32(positions[row]) * frequencies[pair]
            cos, sin = cos_sin(np.float64(angle))
            y[row * stride + pair], y[row * stride + num_pairs + pair] = cos * factor, sin * factor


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
    """Each run of stores may spill over its end, so the runs go in ascending order and mend the spill."""
    for row in range(start, stop):
        cos = angles + row * angles_stride
        sin = cos + num_pairs
        for head in range(num_heads):
            first, target = x + (row * x_stride + head * head_dim), y + (row * y_stride + head * head_dim)
            second = first + num_pairs
            for k in range(0, num_pairs, LANES):
                store(target + k, load(first + k) * load(cos + k) - load(second + k) * load(sin + k))
            for k in range(0, num_pairs, LANES):
                store(target + (num_pairs + k), load(second + k) * load(cos + k) + load(first + k) * load(sin + k))
            for k in range(2 * num_pairs, head_dim, LANES):
                store(target + k, load(first + k))
