"""Matrix products with FP8 weights, or integers with indexed groups, which are widened in registers.

Order: as in `matmul`. A weight is its code, less any zero point, times its scale, rounded to float32. So the bits are
those of the same weights stored as float32.

Weights lie as [panel of 32 outputs][block]. A block is its scales, any zero points in 16 bits, and then its codes as
[byte of a row's block][output]. The side has PLACES words for each pair of inputs, which count bytes from the start of
a panel: where their codes are, and where the scales of each are. So one kernel serves any block size and any groups.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..constants import GROUP, PANEL
from ..language.byte_codes import E4M3_DIVISOR, load_bytes, load_e4m3
from ..language.compiler import Kernel
from ..language.integers import as_row
from ..language.pointers import Address, Floats, Ints, PointerType, as_floats, as_ints, plus_bytes
from ..language.primitive import inline
from ..language.shorts import gather_words, load_shorts
from ..language.vectors import LANES, Vec, lane, load, store_bytes, to_floats
from .matmul import MAX_WIDE_ROWS, STAGED, TILE_HEIGHTS, tile_multiplier
from .walk import Method, method

Bytes = Annotated[Any, PointerType(np.uint8)]

PLACES = 3
_SCALE_BYTES = 4 * PANEL


class Widening(NamedTuple):
    """The kernels for one kind of code."""

    name: str
    method: Method
    embed: Kernel


@inline
def _fp8_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    codes = panel + (places[0] + column)
    scales = load(as_floats(panel + places[1]) + column) * E4M3_DIVISOR
    return load_e4m3(codes) * scales, load_e4m3(codes + PANEL) * scales


@inline
def _integer_weights(codes: Vec, factors: Bytes, column: int) -> Vec:
    return to_floats(codes - load_shorts(factors + (_SCALE_BYTES + 2 * column))) * load(as_floats(factors) + column)


@inline
def _int4_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    both = load_bytes(panel + (places[0] + column))
    return _integer_weights(both & 15, panel + places[1], column), _integer_weights(
        both >> 4, panel + places[2], column
    )


@inline
def _int8_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    codes = panel + (places[0] + column)
    even = _integer_weights(load_bytes(codes), panel + places[1], column)
    return even, _integer_weights(load_bytes(codes + PANEL), panel + places[2], column)


@inline
def _open_block(panel: Any, block: int) -> Any:
    return panel[0], as_ints(panel[1]) + block // 2 * PLACES


def _widening(name: str, bits: int, read: Callable[[Bytes, Ints, int], tuple[Vec, Vec]]) -> Widening:
    """`read(panel, places, column)` gives the weights of 16 outputs for an even input and the next."""

    @inline
    def read_pair(cursor: Any, column: int, num_columns: int) -> Any:
        panel, places = cursor
        low, high = read(panel, places, column), read(panel, places, LANES)
        return (as_row(low[0], high[0]), as_row(low[1], high[1])), (panel, places + PLACES)

    def embed(
        start: int,
        stop: int,
        part: int,
        scratch: Floats,
        ids: Ints,
        table: Bytes,
        panel_bytes: int,
        side: Ints,
        depth: int,
        y: Floats,
        stride: int,
    ) -> None:
        for row in range(start, stop):
            panel, column = table + ids[row] // PANEL * panel_bytes, ids[row] % PANEL // LANES * LANES
            for k in range(0, depth, 2):
                even, odd = read(panel, side + k // 2 * PLACES, column)
                y[row * stride + k], y[row * stride + k + 1] = lane(even, ids[row] % LANES), lane(odd, ids[row] % LANES)

    embed.__name__ = f"embed_{name}"
    multiply, group_bytes = tile_multiplier(_open_block, read_pair), PANEL * GROUP * bits // 8
    product = method(f"matmul_{name}", np.uint8, multiply, TILE_HEIGHTS, MAX_WIDE_ROWS, STAGED, group_bytes)
    return Widening(name, product, Kernel(embed))


WIDENINGS = {
    ("fp8", 8): _widening("fp8", 8, _fp8_pair),
    ("indexed", 4): _widening("indexed_int4", 4, _int4_pair),
    ("indexed", 8): _widening("indexed_int8", 8, _int8_pair),
}
"""By a type's form and bits."""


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
