"""Matrix products of quantised weights and activations, laid out as `quantize` describes.

Order: a group's dot product is an exact integer. An output is one chain over the groups, ascending, of
`fma(dot product, weight scale * activation scale, sum)`.

Weights are read strictly in order, in a loop whose length the compiler does not know and so does not unroll. The
CPU's own prefetcher then keeps up better than it does with any help.
"""

from collections.abc import Callable

from ..simd.compiler import Kernel
from ..simd.integers import INT8_BIAS, add_dots, add_scaled, as_row, load_words, splat_rows
from ..simd.pointers import Floats, Ints
from ..simd.primitive import inline
from ..simd.tiles import TILE_COLUMNS, Tile, load_tile, store_tile, tile_caller
from ..simd.vectors import LANES
from .matmul import PANEL, tile_rows
from .quantize import INPUT_OFFSET, INPUT_SCALE, INPUT_WORDS

_MAX_ROWS = 6  # with AVX-512, the float sums then stay in registers beside the integer ones
_with_tile = tile_caller(_MAX_ROWS)
SCRATCH_FLOATS = _MAX_ROWS * PANEL
_BIAS_BYTES = -0x7F7F7F80 if INT8_BIAS else 0  # 0x80 in each byte
_NIBBLES = 0x0F0F0F0F


@inline
def _int8_step(dots: Tile, x: Floats, lines: Ints) -> Tile:
    weights = as_row(load_words(lines) ^ _BIAS_BYTES, load_words(lines + LANES) ^ _BIAS_BYTES)
    return add_dots(dots, x, INPUT_WORDS, weights)


@inline
def _int4_step(dots: Tile, x: Floats, lines: Ints) -> Tile:
    low, high = load_words(lines), load_words(lines + LANES)
    dots = add_dots(dots, x, INPUT_WORDS, as_row(low & _NIBBLES, high & _NIBBLES))
    return add_dots(dots, x + 4, INPUT_WORDS, as_row((low >> 4) & _NIBBLES, (high >> 4) & _NIBBLES))


def _make_kernel(name: str, add_step: Callable[[Tile, Floats, Ints], Tile]) -> Kernel:
    @inline
    def multiply(
        zeros: Tile,
        sums: Floats,
        x: Floats,
        x_stride: int,
        group: Ints,
        num_groups: int,
        num_steps: int,
        y: Floats,
        stride: int,
    ) -> None:
        for column in range(0, PANEL, TILE_COLUMNS):
            store_tile(sums + column, PANEL, zeros)
        for _ in range(num_groups):
            scales = load_words(group)
            for column in range(0, PANEL, TILE_COLUMNS):
                dots = splat_rows(zeros, x + INPUT_OFFSET, INPUT_WORDS)
                for step in range(num_steps):
                    dots = add_step(dots, x + step, group + (LANES + step * PANEL + column))
                row_scales = as_row((scales << (16 - column)) & -0x10000, scales & -0x10000)
                add_scaled(sums + column, PANEL, dots, x + INPUT_SCALE, INPUT_WORDS, row_scales)
            x, group = x + x_stride, group + (LANES + num_steps * PANEL)
        for column in range(0, PANEL, TILE_COLUMNS):
            store_tile(y + column, stride, load_tile(zeros, sums + column, PANEL))

    def matmul(
        start: int,
        stop: int,
        part: int,
        sums: Floats,
        staged: Floats,
        x_stride: int,
        weights: Ints,
        num_groups: int,
        num_steps: int,
        width: int,
        part_width: int,
        y: Floats,
        stride: int,
    ) -> None:
        """A part is `part_width` of the outputs. A group has as many steps as a weight has bits."""
        for tile in range((stop - start + _MAX_ROWS - 1) // _MAX_ROWS):
            row, num_rows = tile_rows(start, stop, tile, _MAX_ROWS)
            for column in range(part * part_width, min((part + 1) * part_width, width), PANEL):
                x, out = staged + row * INPUT_WORDS, y + (row * stride + column)
                panel = weights + column // PANEL * num_groups * (LANES + num_steps * PANEL)
                _with_tile(num_rows, multiply, (sums, x, x_stride, panel, num_groups, num_steps, out, stride))

    matmul.__name__ = name
    return Kernel(matmul)


BY_BITS = {8: _make_kernel("matmul_int8", _int8_step), 4: _make_kernel("matmul_int4", _int4_step)}
