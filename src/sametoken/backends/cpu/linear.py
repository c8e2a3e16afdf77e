"""The steps of a `FusedLinear`: for each type among its weights, one that stages the inputs and one that multiplies."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...kernels.activations import ACTIVATIONS
from ...kernels.constants import NO_ACTIVATION, PANEL
from ...kernels.cpu import fused
from ...kernels.language.vectors import LANES
from .. import ops
from ..interface import Weights
from ..norms import norm_arguments
from ..steps import Step, Strided, every_row, grain_for, round_up
from ..target import View
from .products import Product, products_of
from .program import entry_of, words_of


class LinearLowering:
    def __init__(self, op: ops.FusedLinear, weights: Weights, max_rows: int, num_threads: int) -> None:
        self._op, self._weights, self._num_threads = op, weights, num_threads
        self._products = products_of(weights[op.weight], op.out.width * (1 + op.is_gated), max_rows)
        self.workspace_floats = max(product.staging_floats for product in self._products)

    def steps(self, view: View, staged: NDArray[np.float32]) -> Iterator[Step]:
        op, x, y = self._op, view(self._op.x), view(self._op.out)
        for product in self._products:
            stage = product.stage_step(x, every_row(x.max_rows), x.count, staged)
            yield self._after_norm(stage, op.norm, x) if op.norm else stage
            if op.bias or op.activation or op.residual:
                yield self._finished(product, staged, view(op.residual or op.out), y)
            else:
                yield product.multiply_step(staged, y, self._num_threads)

    def _after_norm(self, stage: Step, norm: ops.Norm, x: Strided) -> Step:
        arguments = (*call_of(stage), stage.num_parts, x, *norm_arguments(norm, self._weights))
        scratch_floats = fused.ARGUMENT_FLOATS + round_up(x.width, PANEL)
        return Step(
            fused.normalize_and_stage, arguments, x.count, grain_for(x.width), 1, scratch_floats, stage.arguments
        )

    def _finished(self, product: Product, staged: NDArray[np.float32], residual: Strided, y: Strided) -> Step:
        op, first, num_halves = self._op, product.outputs.start, 1 + self._op.is_gated
        width = len(product.outputs) // num_halves
        part_width = product.part_width(self._num_threads, num_halves)
        sums = replace(y, stride=num_halves * part_width + LANES)  # the kernel points it at the scratch
        multiply = product.step_in_parts(staged, sums, part_width, self._num_threads, num_halves)
        sums_offset = fused.ARGUMENT_FLOATS + multiply.scratch_floats
        arguments = (
            *(*call_of(multiply), sums_offset, part_width, width, op.is_gated),
            *((self._weights[op.bias].data[first:], True) if op.bias else (0, False)),
            ACTIVATIONS.index(op.activation) if op.activation else NO_ACTIVATION,
            *(residual.from_column(first), op.residual is not None, y.from_column(first)),
        )
        scratch_floats = sums_offset + multiply.grain * sums.stride
        num_parts = multiply.num_parts // num_halves
        return Step(
            fused.multiply_and_finish, arguments, y.count, multiply.grain, num_parts, scratch_floats, multiply.arguments
        )


def call_of(step: Step) -> tuple[int, NDArray[np.int64], int]:
    words = np.array(words_of(step.arguments), np.int64)
    assert 2 * len(words) <= fused.ARGUMENT_FLOATS
    return entry_of(step), words, len(words)
