"""The step of a norm, which a product may also take as its first."""

from typing import Any

from ..kernels import rowwise
from . import ops
from .interface import Weights
from .steps import Step, Strided, by_row


def norm_step(norm: ops.Norm, weights: Weights, x: Strided, y: Strided) -> Step:
    return by_row(rowwise.normalize, y, x, y, x.width // norm.weight.shape[0], *norm_arguments(norm, weights))


def norm_arguments(norm: ops.Norm, weights: Weights) -> tuple[Any, ...]:
    vectors = (weights[norm.weight].data, weights[norm.bias or norm.weight].data, norm.bias is not None)
    return (*norm.weight.shape, *vectors, norm.centered, float(norm.eps))
