"""`RowOps` for the CPU. Each call adds steps to a program and computes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ..interface import Activation, Linear, Norm
from .buffers import Buffer, Rows
from .kernels import integer_matmul, matmul, quantize, rowwise
from .memory import round_up
from .program import Count, Step
from .quantized import QuantizedMatrix
from .simd.compiler import Kernel
from .simd.vectors import LANES
from .weights import PackedMatrix

_FLOATS_PER_TASK = 8192  # less work than this is not worth handing to another thread
_MATMUL_TASKS_PER_THREAD = 8
_MAX_PART_WIDTH = 128


class Recorder:
    def __init__(self, max_rows: int, num_threads: int) -> None:
        self.steps: list[Step] = []
        self._max_rows = max_rows
        self._num_threads = num_threads

    def linear(self, x: Rows, layer: Linear) -> Rows:
        assert x.width == layer.matrix.num_inputs
        y = self._new(x.count, layer.matrix.num_outputs)
        share = y.width // (_MATMUL_TASKS_PER_THREAD * self._num_threads)
        part_width = min(max(share - share % matmul.PANEL, matmul.PANEL), _MAX_PART_WIDTH)
        multiply = self._integer_product if isinstance(layer.matrix, QuantizedMatrix) else self._float_product
        step = multiply(x, layer.matrix, y.width, part_width, y)
        self.steps.append(replace(step, num_parts=round_up(y.width, part_width) // part_width))
        if layer.bias is not None:
            self._by_row(rowwise.add, y, y, layer.bias.data, 0, y, y.width)
        return y

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        y, weight, bias = self._like(x), norm.weight, norm.bias or norm.weight
        shape = (x.width // weight.width, weight.width)
        options = (norm.bias is not None, norm.centered, float(norm.epsilon))
        self._by_row(rowwise.normalize, x, x, y, *shape, weight.data, bias.data, *options)
        return y

    def activate(self, x: Rows, activation: Activation, factor: Rows | None = None) -> Rows:
        y, kind = self._like(x), rowwise.ACTIVATIONS.index(activation)
        self._by_row(rowwise.activate, x, x, factor or x, y, x.width, kind, factor is not None)
        return y

    def add(self, a: Rows, b: Rows) -> Rows:
        assert (a.count, a.width) == (b.count, b.width)
        y = self._like(a)
        self._by_row(rowwise.add, a, a, b, y, a.width)
        return y

    def scale(self, x: Rows, factor: float) -> Rows:
        y = self._like(x)
        self._by_row(rowwise.scale, x, x, y, x.width, float(factor))
        return y

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        assert sum(widths) == x.width
        offsets = accumulate(widths, initial=x.offset)
        return [replace(x, width=width, offset=offset) for width, offset in zip(widths, offsets, strict=False)]

    def _float_product(self, x: Rows, matrix: PackedMatrix, *output: Any) -> Step:
        staged = self._staging(x, matmul.SUM_BLOCK, matmul.SUM_BLOCK)
        self._by_row(matmul.stage, x, x, x.width, staged)
        arguments = (staged, matrix.data, matrix.depth, *output)
        return Step(matmul.matmul.address(matrix.data.dtype), arguments, x.count, matmul.ROWS_PER_TASK)

    def _integer_product(self, x: Rows, matrix: QuantizedMatrix, *output: Any) -> Step:
        staged = self._staging(x, quantize.GROUP, quantize.INPUT_WORDS)
        self._by_row(quantize.stage_quantized, x, x, x.width, staged, matrix.bits)
        entry = integer_matmul.BY_BITS[matrix.bits].address()
        arguments = (staged, matrix.data, matrix.data.shape[1], integer_matmul.CHAIN_STEPS, *output)
        return Step(entry, arguments, x.count, matmul.ROWS_PER_TASK, scratch_floats=integer_matmul.SCRATCH_FLOATS)

    def _staging(self, x: Rows, block_inputs: int, floats_per_row: int) -> Rows:
        """[block of inputs][row][floats]. An odd number of rows keeps the blocks out of each other's cache sets."""
        stride = (self._max_rows | 1) * floats_per_row
        return Rows(Buffer(round_up(x.width, block_inputs) // block_inputs * stride), x.count, x.width, stride)

    def _embed(self, ids: Any, count: Count, table: PackedMatrix | QuantizedMatrix) -> Rows:
        y = self._new(count, table.num_inputs)
        if isinstance(table, QuantizedMatrix):
            self.steps.append(table.lookup_step(ids, y.count, y))
        else:
            self.steps.append(Step(matmul.embed.address(table.data.dtype), (ids, table.data, table.depth, y), y.count))
        return y

    def _new(self, count: Count, width: int) -> Rows:
        stride = round_up(width, matmul.PANEL) + LANES
        return Rows(Buffer(self._max_rows * stride), count, width, stride)

    def _like(self, x: Rows) -> Rows:
        return self._new(x.count, x.width)

    def _by_row(self, kernel: Kernel, like: Rows, *arguments: Any) -> None:
        self.steps.append(Step(kernel.address(), arguments, like.count, max(1, _FLOATS_PER_TASK // like.width)))
