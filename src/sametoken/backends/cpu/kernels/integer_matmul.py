"""Matrix products of quantised weights and activations, laid out as `quantize` describes.

Order: a group's dot product is an exact integer. An output is one chain over the groups, ascending, of
`fma(dot product, weight scale * activation scale, sum)`.

All tiles take their turn on a block of a few groups while it is in the nearest cache, and each fetches its share of
the next block. So reading and arithmetic overlap at every number of rows.
"""

from collections.abc import Callable

from ..simd.compiler import Kernel
from ..simd.integers import HAS_SHORT_SUMS, add_dots, add_scaled, as_row, load_words, splat_rows, total_dots
from ..simd.pointers import Floats, Ints, prefetch
from ..simd.primitive import inline
from ..simd.target import TILE_VECTORS
from ..simd.tiles import TILE_COLUMNS, Tile, count_rows, tile_caller
from ..simd.vectors import LANES, Vec, load, store
from .matmul import MAX_ROWS_UNAIDED, PANEL, ROWS_PER_TASK
from .quantize import INPUT_OFFSETS, INPUT_SCALE, INPUT_WORDS, group_words

SCRATCH_FLOATS = ROWS_PER_TASK * PANEL
CHAIN_STEPS = 4
"""The kernels take it as an argument: in a loop that it can unroll, the compiler reorders the reads and spills."""

_MAX_ROWS = 4 if HAS_SHORT_SUMS else 6  # as many as leave registers for a second set of sums
_with_tile = tile_caller(_MAX_ROWS)
_GROUPS_PER_BLOCK = 8
_PREFETCH_WORDS = 768
_NIBBLES = 0x0F0F0F0F


@inline
def _read_step(like: Tile, lines: Ints, ahead: Ints, share: int, step: int) -> tuple[Vec, Vec]:
    if count_rows(like) > MAX_ROWS_UNAIDED:
        for vector in range(TILE_VECTORS):
            prefetch(ahead + (step * TILE_VECTORS + vector) * share)
    return load_words(lines + step * PANEL), load_words(lines + (step * PANEL + LANES))


@inline
def _int8_chain(dots: Tile, x: Floats, lines: Ints, ahead: Ints, share: int, num_steps: int) -> Tile:
    for step in range(num_steps):
        low, high = _read_step(dots, lines, ahead, share, step)
        dots = add_dots(dots, x + step, INPUT_WORDS, as_row(low, high))
    return dots


@inline
def _int8_dots(zeros: Tile, x: Floats, lines: Ints, ahead: Ints, share: int, num_steps: int) -> Tile:
    first = splat_rows(zeros, x + INPUT_OFFSETS, INPUT_WORDS)
    if not HAS_SHORT_SUMS:
        return _int8_chain(first, x, lines, ahead, share, 2 * num_steps)
    first = _int8_chain(first, x, lines, ahead, share, num_steps)
    second = splat_rows(zeros, x + (INPUT_OFFSETS + 1), INPUT_WORDS)
    x, lines, ahead = x + CHAIN_STEPS, lines + CHAIN_STEPS * PANEL, ahead + CHAIN_STEPS * TILE_VECTORS * share
    return total_dots(first, _int8_chain(second, x, lines, ahead, share, num_steps))


@inline
def _int4_dots(zeros: Tile, x: Floats, lines: Ints, ahead: Ints, share: int, num_steps: int) -> Tile:
    dots = splat_rows(zeros, x + INPUT_OFFSETS, INPUT_WORDS)
    for step in range(num_steps):
        low, high = _read_step(dots, lines, ahead, share, step)
        dots = add_dots(dots, x + step, INPUT_WORDS, as_row(low & _NIBBLES, high & _NIBBLES))
        dots = add_dots(dots, x + (step + 4), INPUT_WORDS, as_row((low >> 4) & _NIBBLES, (high >> 4) & _NIBBLES))
    return total_dots(zeros, dots)


def _make_kernel(bits: int, group_dots: Callable[[Tile, Floats, Ints, Ints, int, int], Tile]) -> Kernel:
    words = group_words(bits)

    @inline
    def multiply(
        zeros: Tile,
        sums: Floats,
        x: Floats,
        x_stride: int,
        group: Ints,
        num_groups: int,
        ahead: Ints,
        share: int,
        num_steps: int,
    ) -> None:
        """For each line that it reads, it fetches `share` words from `ahead` on."""
        for _ in range(num_groups):
            if count_rows(zeros) > MAX_ROWS_UNAIDED:
                prefetch(ahead)
            scales, ahead = load_words(group), ahead + share
            for column in range(0, PANEL, TILE_COLUMNS):
                row_scales = as_row((scales << (16 - column)) & -0x10000, scales & -0x10000)
                dots = group_dots(zeros, x, group + (LANES + column), ahead, share, num_steps)
                add_scaled(sums + column, PANEL, dots, x + INPUT_SCALE, INPUT_WORDS, row_scales)
                ahead = ahead + bits * TILE_VECTORS * share
            x, group = x + x_stride, group + words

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
        """A part is `part_width` of the outputs."""
        num_rows = stop - start
        num_tiles = (num_rows + _MAX_ROWS - 1) // _MAX_ROWS
        least_rows, num_taller = num_rows // num_tiles, num_rows % num_tiles
        share, group_share = (LANES + num_tiles - 1) // num_tiles, words // num_tiles
        for column in range(part * part_width, min((part + 1) * part_width, width), PANEL):
            for index in range(0, num_rows * PANEL, LANES):
                store(sums + index, 0.0)
            for first in range(0, num_groups, _GROUPS_PER_BLOCK):
                block = weights + (column // PANEL * num_groups + first) * words
                count = min(_GROUPS_PER_BLOCK, num_groups - first)
                ahead = block + (_PREFETCH_WORDS if num_tiles == 1 else _GROUPS_PER_BLOCK * words)
                for tile in range(num_tiles):
                    row = tile * least_rows + min(tile, num_taller)
                    x = staged + (first * x_stride + (start + row) * INPUT_WORDS)
                    arguments = (sums + row * PANEL, x, x_stride, block, count, ahead, share, num_steps)
                    _with_tile(least_rows + (tile < num_taller), multiply, arguments)
                    ahead = ahead + count * group_share
            for row in range(num_rows):
                for half in range(0, PANEL, LANES):
                    store(y + ((start + row) * stride + column + half), load(sums + (row * PANEL + half)))

    matmul.__name__ = f"matmul_int{bits}"
    return Kernel(matmul)


BY_BITS = {8: _make_kernel(8, _int8_dots), 4: _make_kernel(4, _int4_dots)}
