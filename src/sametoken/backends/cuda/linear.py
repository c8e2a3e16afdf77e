"""A GPU's steps for the three ops that multiply by weights."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...kernels.activations import ACTIVATIONS
from ...kernels.constants import LANES, NO_ACTIVATION
from ...kernels.cuda.copies import append_to_heads
from ...kernels.cuda.product import NOT_HELD
from .. import ops
from ..interface import Weights
from ..matrices.matrix import Matrix, Stack
from ..norms import norm_arguments
from ..steps import Array, BatchSize, Step, Strided, every_row
from ..target import SortedPairs, View
from .products import Epilogue, GpuProduct, Routes

PAIRS_PER_BLOCK = 64


class LinearLowering:
    """A product for each type among the weights."""

    def __init__(self, op: ops.FusedLinear, weights: Weights, max_rows: int, num_multiprocessors: int) -> None:
        self._op, self._weights = op, weights
        self._products = [
            (outputs.start, GpuProduct(matrix, len(outputs), max_rows, num_multiprocessors))
            for matrix, outputs in weights[op.weight].giving(op.out.width)
        ]
        self.workspace_floats = max(product.staging_floats for _, product in self._products)

    def steps(self, view: View, staged: Array) -> Iterator[Step]:
        op, x, y = self._op, view(self._op.x), view(self._op.out)
        norm = norm_arguments(op.norm, self._weights) if op.norm else None
        activation = ACTIVATIONS.index(op.activation) if op.activation else NO_ACTIVATION
        for first, product in self._products:
            if needs_staging := norm or not product.can_read(x):
                yield product.stage_step(x, every_row(x.max_rows), x.count, staged, norm)
            bias = self._weights[op.bias].data[first:] if op.bias else None
            epilogue = Epilogue(
                op.is_gated, bias, activation, view(op.residual).from_column(first) if op.residual else None
            )
            yield from product.multiply_steps(staged if needs_staging else x, y.from_column(first), epilogue)


class HeadLinearLowering:
    def __init__(self, op: ops.HeadLinear, weights: Weights, max_rows: int, num_multiprocessors: int) -> None:
        self._op, self._num_appended = op, op.appended.width // op.num_heads if op.appended else 0
        self._width, (matrix,) = op.out.width // op.num_heads - self._num_appended, weights[op.weight].matrices
        self._product = GpuProduct(matrix, self._width, max_rows, num_multiprocessors, op.num_heads)
        self.workspace_floats = self._product.staging_floats

    def steps(self, view: View, staged: Array) -> Iterator[Step]:
        op, x, y = self._op, view(self._op.x), view(self._op.out)
        if needs_staging := not self._product.can_read(x):
            yield self._product.stage_step(x, every_row(x.max_rows), x.count, staged)
        yield from self._product.multiply_steps(staged if needs_staging else x, y)
        if op.appended:
            arguments = (view(op.appended), self._num_appended, y, self._width)
            num_vectors = -(-self._num_appended // LANES)
            yield Step(append_to_heads, arguments, y.count, num_parts=op.num_heads, num_iterations=num_vectors)


class ExpertProduct:
    """A stack is one matrix for all experts. Or it is one for each expert, or two if gates and ups differ in type.

    Then experts of floats may have several types too, which take a launch each.
    """

    tasks_per_block = 1

    def __init__(self, op: ops.Experts, stack: Stack, width: int, max_pairs: int, num_multiprocessors: int) -> None:
        self._num_experts, self._stack, self._sizes = op.num_experts, stack, (max_pairs, num_multiprocessors)
        self._runs = stack.giving(width)
        self.staging_floats = max(self._product(*run).staging_floats for run in self._runs)

    def steps(self, x: Strided, rows: Array, pairs: SortedPairs, staged: Array, y: Strided) -> Iterator[Step]:
        def rows_per_block(size: BatchSize) -> int:
            return min(-(-pairs.num_pairs.expected(size) // self._num_experts), PAIRS_PER_BLOCK)

        for number, (first, outputs) in enumerate(self._runs):
            yield self._product(first, outputs).stage_step(x, rows, pairs.num_pairs, staged)
            for held in self._experts_by_type(number):
                matrix = next(iter(held.values()))
                table, side = self._locate(held, matrix)
                experts = (table, tuple(held.values()), side, len(matrix.data))
                routes = Routes(pairs.blocks, pairs.num_tasks, *experts, rows_per_block)
                product = self._product(matrix, outputs)
                yield from product.multiply_steps(staged, y.from_column(outputs.start), routes=routes)

    def _product(self, matrix: Matrix, outputs: range) -> GpuProduct:
        return GpuProduct(matrix, len(outputs), *self._sizes)

    def _experts_by_type(self, run: int) -> list[dict[int, Matrix]]:
        matrices = self._stack.matrices[run :: len(self._runs)]
        if len(self._stack.matrices) == 1:
            (whole,), size = matrices, len(matrices[0].data) // self._num_experts
            starts = range(0, len(whole.data), size)
            matrices = tuple(replace(whole, data=whole.data[start : start + size]) for start in starts)  # type: ignore[type-var]
        by_type: dict[str, dict[int, Matrix]] = defaultdict(dict)
        for expert, matrix in enumerate(matrices):
            by_type[matrix.reading().reader.name][expert] = matrix
        return list(by_type.values())

    def _locate(self, held: dict[int, Matrix], first: Matrix) -> tuple[Array, Array | int]:
        """Each expert's offsets, and the distinct sides end to end."""
        table, sides, starts = np.full((self._num_experts, 2), NOT_HELD, np.int64), list[Array](), dict[int, int]()
        for expert, matrix in held.items():
            if id(side := matrix.reading().side) not in starts:
                starts[id(side)] = sum(len(each) for each in sides)
                sides += [] if isinstance(side, int) else [side.ravel()]
            table[expert] = matrix.data.address - first.data.address, starts[id(side)]
        return table, np.concatenate(sides) if sides else 0
