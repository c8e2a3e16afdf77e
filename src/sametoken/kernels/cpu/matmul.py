"""Matrix products.

Order: an output is a chain of fused multiply-adds over each block of SUM_BLOCK inputs, ascending from zero, and
the blocks' sums are added in ascending order. Vectors run across outputs, so no tiling can change a bit.

Activations are first staged as [block][row][SUM_BLOCK], which puts a tile's operands at constant offsets.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..constants import GROUP, PANEL, STAGED_PART, SUM_BLOCK
from ..language.compiler import Kernel
from ..language.cpu.integers import in_order
from ..language.cpu.target import TILE_ROWS
from ..language.cpu.tiles import Tile, add_outer, add_to_memory, count_columns, count_rows, load_weight_rows, store_tile
from ..language.pointers import Floats, Ints, Weights, as_address, item_bytes, plus_bytes, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, store
from ..reductions import load_or
from .walk import LINE_BYTES, Fetch, Method, Staged, method

STAGED = Staged(SUM_BLOCK, SUM_BLOCK)
TILE_HEIGHTS = (TILE_ROWS, TILE_ROWS * 2 // 3)
MAX_WIDE_ROWS = 2  # so few rows need the whole panel, or each multiply-add waits for the one before
_TURN_BYTES, _PAGE_BYTES = 256, 4096
# A taller tile is probably one of many, whose inputs do not stay in a near cache: the next are fetched ahead.
_MAX_ROWS_NEARBY = TILE_ROWS - 2


@Kernel
def stage(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    rows: Ints,
    x: Floats,
    stride: int,
    width: int,
    staged: Floats,
    block_size: int,
) -> None:
    """`rows` names the row of `x` that each staged one copies."""
    for row in range(start, stop):
        for k in range(part * STAGED_PART, min((part + 1) * STAGED_PART, width), LANES):
            at = k // SUM_BLOCK * block_size + row * SUM_BLOCK + k % SUM_BLOCK
            store(staged + at, load_or(x + rows[row] * stride, k, width, 0.0))


@inline
def _in_pages(ahead: Any, log_pages: int) -> Any:
    """As `ahead` runs through some pages of memory in order, this takes turns among as many pages further on."""
    offset = as_address(ahead) & ((_PAGE_BYTES << log_pages) - 1)
    turn, rest, last = offset // _TURN_BYTES, offset % _TURN_BYTES, (1 << log_pages) - 1
    return plus_bytes(ahead, (last + (turn & last)) * _PAGE_BYTES + (turn >> log_pages) * _TURN_BYTES + rest - offset)


def tile_multiplier(
    open_block: Callable[..., Any], read_pair: Callable[..., Any], rereads: bool = False
) -> Callable[..., None]:
    """`read_pair(cursor, column, num_columns)` gives the weights of two inputs, and the cursor for the next two.

    With `rereads` it also stores them, just before where the cursor's first member then points. A narrow tile takes
    the odd input's from there, and so needs no registers for them meanwhile.
    """

    @inline
    def multiply(
        zeros: Tile, x: Floats, x_stride: int, panel: Any, first: int, end: int, y: Floats, stride: int, fetch: Fetch
    ) -> None:
        ahead, share, log_pages, next_x = fetch
        pair_bytes = 2 * count_columns(zeros) * item_bytes(panel[0])
        share = -(-share * count_columns(zeros) // (PANEL * GROUP // 2))
        for block in range(first, end, SUM_BLOCK):
            following = x + x_stride if block + SUM_BLOCK < end else next_x
            for column in range(0, PANEL, count_columns(zeros)):
                sums, cursor = zeros, open_block(panel, block)
                for k in range(0, min(SUM_BLOCK, end - block), 2):
                    fetched = ahead
                    if count_rows(zeros) > _MAX_ROWS_NEARBY:
                        prefetch(following + k * count_rows(zeros))
                        prefetch(following + (k * count_rows(zeros) + LANES))
                    elif log_pages:
                        fetched = _in_pages(ahead, log_pages)
                    for offset in range(0, pair_bytes, LINE_BYTES):
                        prefetch(plus_bytes(fetched, offset))
                    ahead = plus_bytes(ahead, share)
                    (even, odd), cursor = read_pair(cursor, column, count_columns(zeros))
                    sums = in_order(add_outer(sums, x + k, SUM_BLOCK, even))
                    if rereads:
                        odd = (
                            load_weight_rows(cursor[0] + 2 * (column - PANEL))[1]
                            if count_columns(zeros) < PANEL
                            else odd
                        )
                    sums = in_order(add_outer(sums, x + k + 1, SUM_BLOCK, odd))
                if block == 0:
                    store_tile(y + column, stride, sums)
                else:
                    add_to_memory(y + column, stride, sums)
            x = x + x_stride

    return multiply


@inline
def _open_block(panel: Any, block: int) -> Weights:
    return panel[0] + block * PANEL


@inline
def _read_pair(weights: Weights, column: int, num_columns: int) -> Any:
    return load_weight_rows(weights + 2 * column), weights + 2 * PANEL


@functools.cache
def float_method(dtype: np.dtype[Any]) -> Method:
    """The depth is even: both operands are padded with a zero if need be."""
    multiply = tile_multiplier(_open_block, _read_pair)
    return method(
        f"matmul_{dtype}", dtype, multiply, TILE_HEIGHTS, MAX_WIDE_ROWS, STAGED, PANEL * GROUP * dtype.itemsize
    )
