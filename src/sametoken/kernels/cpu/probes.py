"""Loops that do nothing but read memory, or nothing but multiply and add in registers."""

from ..language.compiler import Kernel
from ..language.cpu.integers import add_own_dots, in_order
from ..language.cpu.target import TILE_ROWS
from ..language.cpu.tiles import TILE_COLUMNS, Tile, load_row, load_tile, square_and_add, store_tile, with_tile
from ..language.pointers import Floats, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, bits_of, from_bits, load, splat, store


@Kernel
def read_memory(
    start: int, stop: int, part: int, scratch: Floats, data: Floats, part_floats: int, num_streams: int, ahead: int
) -> None:
    stream_floats, seen = part_floats // num_streams, splat(0)
    for first in range(part * part_floats, part * part_floats + stream_floats, LANES):
        for stream in range(num_streams):
            prefetch(data + (first + stream * stream_floats + ahead))
            seen = seen | bits_of(load(data + (first + stream * stream_floats)))
    store(scratch, from_bits(seen))


@inline
def _spin(like: Tile, scratch: Floats, zeros: Floats, num_rounds: int) -> None:
    tile = load_tile(like, zeros, TILE_COLUMNS)
    for _ in range(num_rounds):
        tile = square_and_add(tile)
    store_tile(scratch, TILE_COLUMNS, tile)


@Kernel
def multiply_add(start: int, stop: int, part: int, scratch: Floats, zeros: Floats, num_rounds: int) -> None:
    """TILE_ROWS * TILE_COLUMNS fused multiply-adds a round. The compiler must not know that they are of zeros."""
    with_tile(TILE_ROWS, _spin, (scratch, zeros, num_rounds))


@inline
def _spin_dots(like: Tile, scratch: Floats, zeros: Floats, num_rounds: int) -> None:
    tile, row = load_tile(like, zeros, TILE_COLUMNS), load_row(zeros, LANES)
    for _ in range(num_rounds):
        tile = in_order(add_own_dots(tile, row))
    store_tile(scratch, TILE_COLUMNS, tile)


@Kernel
def dot_products(start: int, stop: int, part: int, scratch: Floats, zeros: Floats, num_rounds: int) -> None:
    """TILE_ROWS * TILE_COLUMNS dot products of four bytes a round."""
    with_tile(TILE_ROWS, _spin_dots, (scratch, zeros, num_rounds))
