"""Matrix products with MXFP4 weights, which are widened in registers.

Order: as in `matmul`. Widening is exact, so the bits are those of the same weights stored as floats.
"""

from typing import Any

import numpy as np

from ..constants import GROUP, PANEL, SUM_BLOCK
from ..float_readers import MXFP4_GROUP_WORDS, MXFP4_SCALE_WORDS, e8m0_scale
from ..language.cpu.integers import as_row, in_order
from ..language.cpu.target import IS_ARM, TILE_ROWS
from ..language.cpu.tiles import Tile, add_outer, add_to_memory, count_columns, store_tile
from ..language.nibbles import widen_e2m1
from ..language.pointers import Floats, plus_bytes, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, load_words
from .matmul import STAGED
from .walk import Fetch, method

_MAX_ROWS = TILE_ROWS * 2 // 3  # codes and scales take registers too


@inline
def _multiply(
    zeros: Tile, x: Floats, x_stride: int, panel: Any, first: int, end: int, y: Floats, stride: int, fetch: Fetch
) -> None:
    ahead, share = fetch[0], -(-fetch[1] * count_columns(zeros) // (4 * PANEL))
    for block in range(first, end, SUM_BLOCK):
        for column in range(0, PANEL, count_columns(zeros)):
            sums = zeros
            for number in range(min(SUM_BLOCK, end - block) // GROUP):
                group = panel[0] + (block // GROUP + number) * MXFP4_GROUP_WORDS
                exponents = load_words(group) >> (column // 2)
                low_scale, high_scale = e8m0_scale(exponents & 0xFF), e8m0_scale((exponents >> 8) & 0xFF)
                for step in range(4):
                    codes, inputs = group + (MXFP4_SCALE_WORDS + step * PANEL + column), x + (number * GROUP + 8 * step)
                    low, high = load_words(codes), load_words(codes + LANES)
                    for line in range(1 + count_columns(zeros) // LANES):
                        prefetch(ahead + line * LANES)
                    ahead = plus_bytes(ahead, share)
                    for k in range(8):
                        weights = as_row(widen_e2m1(low) * low_scale, widen_e2m1(high) * high_scale)
                        sums, low, high = add_outer(sums, inputs + k, SUM_BLOCK, weights), low >> 4, high >> 4
                        if IS_ARM:  # else all eight inputs' weights are widened first, and spill
                            sums = in_order(sums)
            if block == 0:
                store_tile(y + column, stride, sums)
            else:
                add_to_memory(y + column, stride, sums)
        x = x + x_stride


MXFP4_METHOD = method("matmul_mxfp4", np.int32, _multiply, (_MAX_ROWS,), 0, STAGED, 4 * MXFP4_GROUP_WORDS)
