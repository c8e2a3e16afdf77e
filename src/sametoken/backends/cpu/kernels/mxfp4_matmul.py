"""Matrix products with MXFP4 weights, which are widened in registers.

Order: as in `matmul`. Widening is exact, so the bits are those of the same weights stored as floats.

Weights lie as [panel of 32 outputs][group of 32 inputs]. A group is a line of 16 words with the scales, those of the
panel's first half in the lowest byte and the others in the next. Then come the codes, [step][output]: a word holds
eight consecutive inputs, the first in the lowest nibble.
"""

import math

from ....utils.weight_types import MXFP4
from ..simd.compiler import Kernel
from ..simd.integers import as_row, in_order, load_words
from ..simd.nibbles import widen_e2m1
from ..simd.pointers import Floats, Ints, prefetch
from ..simd.primitive import inline
from ..simd.target import IS_ARM, TILE_ROWS
from ..simd.tiles import TILE_COLUMNS, Tile, add_outer, add_to_memory, store_tile, tile_caller
from ..simd.vectors import LANES, Vec, from_bits, select
from .matmul import PANEL, SUM_BLOCK, tile_rows

SCALE_WORDS = LANES
GROUP_WORDS = SCALE_WORDS + 4 * PANEL

_GROUP = MXFP4.num_weights
_GROUPS_PER_SUM = SUM_BLOCK // _GROUP
_MAX_ROWS = TILE_ROWS * 2 // 3  # codes and scales take registers too
_with_tile = tile_caller(_MAX_ROWS)
_PREFETCH_WORDS = 4 * GROUP_WORDS


@inline
def _scale(exponent: Vec) -> Vec:
    return select(exponent == 255, math.nan, select(exponent == 0, 2.0**-127, from_bits(exponent << 23)))


@inline
def _multiply(zeros: Tile, x: Floats, block_size: int, panel: Ints, num_groups: int, y: Floats, stride: int) -> None:
    for first in range(0, num_groups, _GROUPS_PER_SUM):
        for column in range(0, PANEL, TILE_COLUMNS):
            sums = zeros
            for number in range(min(_GROUPS_PER_SUM, num_groups - first)):
                group = panel + (first + number) * GROUP_WORDS
                exponents = load_words(group) >> (column // 2)
                low_scale, high_scale = _scale(exponents & 0xFF), _scale((exponents >> 8) & 0xFF)
                prefetch(group + _PREFETCH_WORDS)
                for step in range(4):
                    codes, inputs = group + (SCALE_WORDS + step * PANEL + column), x + (number * _GROUP + 8 * step)
                    low, high = load_words(codes), load_words(codes + (TILE_COLUMNS - LANES))
                    prefetch(codes + _PREFETCH_WORDS)
                    prefetch(codes + (_PREFETCH_WORDS + TILE_COLUMNS - LANES))
                    for k in range(8):
                        weights = as_row(widen_e2m1(low) * low_scale, widen_e2m1(high) * high_scale)
                        sums, low, high = add_outer(sums, inputs + k, SUM_BLOCK, weights), low >> 4, high >> 4
                        if IS_ARM:  # else all eight inputs' weights are widened first, and spill
                            sums = in_order(sums)
            if first == 0:
                store_tile(y + column, stride, sums)
            else:
                add_to_memory(y + column, stride, sums)
        x = x + block_size


@Kernel
def matmul_mxfp4(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    staged: Floats,
    block_size: int,
    weights: Ints,
    num_groups: int,
    width: int,
    part_width: int,
    y: Floats,
    stride: int,
) -> None:
    """A part is `part_width` of the outputs."""
    for tile in range((stop - start + _MAX_ROWS - 1) // _MAX_ROWS):
        row, num_rows = tile_rows(start, stop, tile, _MAX_ROWS)
        for column in range(part * part_width, min((part + 1) * part_width, width), PANEL):
            panel, out = weights + column // PANEL * num_groups * GROUP_WORDS, y + (row * stride + column)
            _with_tile(num_rows, _multiply, (staged + row * SUM_BLOCK, block_size, panel, num_groups, out, stride))
