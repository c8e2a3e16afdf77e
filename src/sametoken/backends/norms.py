"""The step of a norm, which a product may also take as its first."""

from dataclasses import replace
from typing import Any

from ..kernels.constants import LANES
from ..kernels.norms import NORM_BURST, normalize
from . import ops
from .interface import Weights
from .steps import Step, Strided, by_row


def norm_step(norm: ops.Norm, weights: Weights, x: Strided, y: Strided) -> Step:
    num_groups, width = x.width // norm.weight.shape[0], norm.weight.shape[0]
    step = by_row(normalize, y, x, y, num_groups, *norm_arguments(norm, weights))
    return replace(step, num_iterations=num_groups * -(-width // (NORM_BURST * LANES)))


def norm_arguments(norm: ops.Norm, weights: Weights) -> tuple[Any, ...]:
    vectors = (weights[norm.weight].data, weights[norm.bias or norm.weight].data, norm.bias is not None)
    return (*norm.weight.shape, *vectors, norm.centered, float(norm.eps))
