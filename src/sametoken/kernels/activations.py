"""Activations, as a kernel of their own and for the products that end in one."""

from .functions import gelu, gelu_tanh, log, maximum, sigmoid, silu, tanh
from .language.compiler import Kernel
from .language.pointers import Floats
from .language.primitive import inline
from .language.sharing import prange
from .language.vectors import (
    LANES,
    Vec,
    load,
    splat,
    store_private,
)

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "square", "log10", "sigmoid", "tanh", "relu2")
_SILU, _GELU, _GELU_TANH, _RELU, _SQUARE, _LOG10, _SIGMOID, _TANH, _RELU2 = range(9)
_LOG10_E = 0.4342944819032518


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
