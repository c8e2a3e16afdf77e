"""The steps of a matrix product on a GPU: one that stages the inputs, and one for each of the type's schedules.

Only one of those is launched in a batch. Each gives the same bits for any number of rows, so the choice is free.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...kernels.constants import GROUP, NO_ACTIVATION
from ...kernels.cuda import staging
from ...kernels.cuda.float_matmul import float_products
from ...kernels.cuda.integer_matmul import MAX_GROUPS_PAST_END, integer_products
from ...kernels.cuda.product import Product
from ...kernels.readers import Decoder
from ..matrices.matrix import Matrix
from ..steps import Array, BatchSize, Count, Step, Strided

_NO_NORM = (0, 0, False, False, 0.0)
_ALIGNMENT = 16  # bytes, of the rows that a product of floats reads


class Epilogue(NamedTuple):
    """What follows a product in the same kernel."""

    is_gated: bool = False
    bias: Array | None = None
    activation: int = NO_ACTIVATION
    residual: Strided | None = None


class Routes(NamedTuple):
    """For a product whose rows are pairs, sorted by expert."""

    blocks: Array
    num_blocks: Count
    experts: Array  # [expert]: its offsets from the first one's weights and side
    matrices: Sequence[Matrix]  # which those offsets lead to
    side: Array | int
    num_panels: int  # of an expert
    rows_per_block: Callable[[BatchSize], int]  # on average


class GpuProduct:
    """The first `width` outputs of a matrix, or of each of `num_heads` that are stacked in it."""

    def __init__(self, matrix: Matrix, width: int, max_rows: int, num_multiprocessors: int, num_heads: int = 1) -> None:
        self._matrix, self._width, self._num_heads = matrix, width, num_heads
        self._num_multiprocessors = num_multiprocessors
        self._reader, self._side, self._is_mixed = matrix.reading()
        self._num_groups = -(-matrix.num_inputs // GROUP)
        group_floats = staging.GROUP_WORDS if isinstance(self._reader, Decoder) else GROUP
        self._head_floats = self._num_groups * group_floats
        self.staging_floats = max_rows * num_heads * self._head_floats + MAX_GROUPS_PAST_END * group_floats

    def can_read(self, x: Strided) -> bool:
        """Whether it can take these rows as they lie, with no staging."""
        offsets = (x.data.address, 4 * x.stride, 4 * self._matrix.num_inputs * (self._num_heads > 1))
        return not isinstance(self._reader, Decoder) and not any(each % _ALIGNMENT for each in offsets)

    def stage_step(
        self, x: Strided, rows: Array, count: Count, staged: Array, norm: Sequence[Any] | None = None
    ) -> Step:
        """Stages the `count` rows of `x` that `rows` names. `norm` is as `norm_arguments` gives it."""
        kernel, offset, num_runs = staging.stage_floats, 0, 0
        if isinstance(self._reader, Decoder):
            kernel = staging.stage_mixed if self._is_mixed else staging.stage_rounded
            offset, num_runs = self._reader.offset, self._reader.num_runs
        target = (staged, self._num_heads * self._head_floats, offset, num_runs)
        arguments = (rows, x, self._matrix.num_inputs, *target, bool(norm), *(norm[1:] if norm else _NO_NORM))
        return Step(kernel, arguments, count, num_parts=self._num_heads, num_iterations=self._num_groups)

    def multiply_steps(
        self,
        source: Strided | Array,
        y: Strided,
        epilogue: Epilogue = Epilogue(),  # noqa: B008
        routes: Routes | None = None,
    ) -> Iterator[Step]:
        """`source` is the staged inputs, or a tensor that it `can_read`. Each head has an equal share of `y`."""
        data, depth, num_heads = self._matrix.data, self._matrix.num_inputs, self._num_heads
        is_gated, bias, activation, residual = epilogue
        side, num_panels = (routes.side, routes.num_panels) if routes else (self._side, len(data) // num_heads)
        is_staged = not isinstance(source, Strided)
        weights = data if isinstance(self._reader, Decoder) else data.view(self._reader.dtype)
        arguments = (
            *((source, num_heads * self._head_floats, self._head_floats) if is_staged else (source, depth)),
            *(weights, side, data.strides[0], num_panels, depth, self._width),
            *((True, routes.blocks, routes.experts) if routes else (False, 0, 0)),
            *(is_gated, 0 if bias is None else bias, bias is not None, activation),
            *((residual, True) if residual else (0, 0, False)),
            *(y, y.width // num_heads),
        )
        products = integer_products(self._reader) if isinstance(self._reader, Decoder) else float_products(self._reader)

        def best(size: BatchSize) -> Product:
            if routes:
                return self._choose(products, routes.rows_per_block(size), routes.num_blocks.expected(size))
            return self._choose(products, y.count.expected(size), num_heads)

        for each in products:
            count, grain = (routes.num_blocks, 1) if routes else (y.count, each.num_rows)
            num_parts = num_heads * -(-self._width // each.num_columns)
            suits, reaches = _is_result_of(best, each), routes.matrices if routes else ()
            yield Step(each.kernel, arguments, count, grain, num_parts, each.shared_floats, reaches, suits=suits)

    def _choose(self, products: Sequence[Product], num_rows: int, num_products: int) -> Product:
        """The largest tile if the rows fill half of it and there is one for every other multiprocessor.

        Otherwise the first of the others that holds the rows, or else the last of them.
        """
        *others, largest = products
        num_tiles = num_products * -(-num_rows // largest.num_rows) * -(-self._width // largest.num_columns)
        if 2 * num_rows > largest.num_rows and 2 * num_tiles >= self._num_multiprocessors:
            return largest
        return next((each for each in others if num_rows <= each.num_rows), others[-1])


def _is_result_of(choose: Callable[[BatchSize], Product], product: Product) -> Callable[[BatchSize], bool]:
    return lambda size: choose(size) is product
