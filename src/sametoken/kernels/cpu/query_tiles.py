"""What the attention kernels share: where a query tile's scores lie, and which keys its queries see."""

from typing import Any, TypeAlias

from ..constants import PAGE_SIZE
from ..language.cpu.target import TILE_ROWS
from ..language.cpu.tiles import TILE_COLUMNS
from ..language.pointers import Floats, Weights, cast_like, is_int8
from ..language.primitive import inline

QUERY_TILE = 24
BLOCK_PAGES = 4  # whose values stay in the nearest cache while the register tiles take their turns
MAX_PAGES_AHEAD = 2 * BLOCK_PAGES
BLOCK_KEYS = BLOCK_PAGES * PAGE_SIZE

Pages: TypeAlias = Any
"""One head's keys or values in page 0, a page table, its last entry, the page stride, `head_dim`, and
the addresses of the pages that are read after the last."""

View: TypeAlias = Any
"""What a piece's queries see: their indices, the window, and the bounds of the piece's keys."""


@inline
def cell_of(table: Floats, height: int, column: int) -> Floats:
    """Scores and outputs lie as [block of TILE_COLUMNS columns][`height` queries][column]."""
    return table + (column // TILE_COLUMNS * TILE_COLUMNS * height + column % TILE_COLUMNS)


@inline
def pages_ahead(cache: Weights) -> int:
    """How far ahead pages are fetched."""
    return MAX_PAGES_AHEAD if is_int8(cache) else BLOCK_PAGES


@inline
def moved(run: Pages, offset: int) -> Pages:
    """The same pages from `offset` further on, as from their keys to their values."""
    cache, pages, last, stride, head_dim, following = run
    return cache + offset, pages, last, stride, head_dim, following


@inline
def later_page(run: Pages, number: int) -> Weights:
    """A page to fetch. Short sequences are read one after the other, so it may be another's."""
    cache, pages, last, stride, _, following = run
    return cache + pages[number] * stride if number <= last else cast_like(cache, following[number - last - 1])


@inline
def visible(view: View, query: int) -> tuple[int, int]:
    indices, window, low, high = view
    return max(low, int(indices[query]) + 1 - window), min(high, int(indices[query]) + 1)


@inline
def register_tiles(num_queries: int) -> tuple[int, int]:
    """Their number, and the rows of each but the last."""
    num_tiles = (num_queries + TILE_ROWS - 1) // TILE_ROWS
    return num_tiles, (num_queries + num_tiles - 1) // num_tiles
