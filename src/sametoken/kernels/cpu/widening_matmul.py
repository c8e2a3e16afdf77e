"""Matrix products with FP8 weights, or integers with indexed groups, which are widened in registers.

Order: as in `matmul`. A weight is its code, less any zero point, times its scale, rounded to float32. So the bits are
those of the same weights stored as float32.
"""

import functools
from typing import Any

import numpy as np

from ..constants import GROUP, PANEL
from ..float_readers import PLACES, Widening
from ..language.compiler import Kernel
from ..language.cpu.integers import as_row
from ..language.pointers import Address, Floats, Ints, as_ints, plus_bytes
from ..language.primitive import inline
from ..language.shorts import gather_words
from ..language.vectors import LANES, store_bytes
from .matmul import MAX_WIDE_ROWS, STAGED, TILE_HEIGHTS, tile_multiplier
from .walk import Method, method


@inline
def _open_block(panel: Any, block: int) -> Any:
    return panel[0], as_ints(panel[1]) + block // 2 * PLACES


@functools.cache
def widening_method(widening: Widening) -> Method:
    read = widening.read_places

    @inline
    def read_pair(cursor: Any, column: int, num_columns: int) -> Any:
        panel, places = cursor
        low, high = read(panel, places, column), read(panel, places, LANES)
        return (as_row(low[0], high[0]), as_row(low[1], high[1])), (panel, places + PLACES)

    multiply, group_bytes = tile_multiplier(_open_block, read_pair), PANEL * GROUP * widening.bits // 8
    return method(
        f"matmul_{widening.reader.name}", np.uint8, multiply, TILE_HEIGHTS, MAX_WIDE_ROWS, STAGED, group_bytes
    )


@Kernel
def transpose_codes(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    source: Address,
    target: Ints,
    num_blocks: int,
    block_bytes: int,
    factor_bytes: int,
) -> None:
    """Items are panels. `source` is the address of [output][block]. It skips the factors that start each block."""
    row_bytes = num_blocks * block_bytes
    for index in range(start * num_blocks, stop * num_blocks):
        stored = source + index // num_blocks * PANEL * row_bytes + index % num_blocks * block_bytes
        for column in range(0, PANEL, LANES):
            for word in range((block_bytes - factor_bytes) // 4):
                first = factor_bytes + 4 * word
                four = gather_words(stored + column * row_bytes + first, row_bytes)
                for byte in range(4):
                    at = (index * block_bytes + first + byte) * PANEL + column
                    store_bytes(plus_bytes(target, at), four >> 8 * byte)
