"""Attention's two products, with a cache of floats.

Order: a score is one chain of fused multiply-adds over `head_dim`. An output is one chain over the keys, ascending.
"""

from ..constants import PAGE_SIZE
from ..language.cpu.target import TILE_VECTORS
from ..language.cpu.tiles import TILE_COLUMNS, Tile, add_outer, load_row, load_tile, store_tile, with_tile
from ..language.pointers import Floats, Weights, prefetch
from ..language.primitive import inline, subroutine
from ..language.vectors import LANES
from .query_tiles import BLOCK_KEYS, QUERY_TILE, Pages, View, cell_of, later_page, pages_ahead, register_tiles, visible


@inline
def load_query(target: Floats, source: Floats, spare: Floats, head_dim: int) -> None:
    for k in range(head_dim):
        target[k * QUERY_TILE] = source[k]


@inline
def score(
    zeros: Tile,
    queries: Floats,
    scores: Floats,
    keys: Weights,
    apart: int,
    ahead: Weights,
    further: Weights,
    head_dim: int,
) -> None:
    sums = zeros
    for k in range(head_dim):
        prefetch(ahead + k * PAGE_SIZE)
        if TILE_VECTORS == 2:
            prefetch(further + k * PAGE_SIZE)
        sums = add_outer(sums, queries + k * QUERY_TILE, 1, load_row(keys + k * PAGE_SIZE, apart))
    store_tile(scores, TILE_COLUMNS, sums)


@inline
def _seen_by_all(view: View, query: int, count: int) -> tuple[int, int]:
    low = visible(view, query + count - 1)[0]
    return low, max(low, visible(view, query)[1])


@subroutine
def _mix(
    like: Tile,
    mixed: Floats,
    weights: Floats,
    height: int,
    values: Pages,
    low: int,
    high: int,
    columns: tuple[int, int],
) -> None:
    """Continue the chains in `mixed` over the keys from `low` to `high`.

    With all the columns, their blocks take turns to fetch a later page in order. With some, each fetches its own.
    """
    cache, pages, _, stride, head_dim, _ = values
    column_step, slot_step = (PAGE_SIZE, TILE_COLUMNS) if columns[1] - columns[0] >= head_dim else (1, head_dim)
    for column in range(columns[0], columns[1] if low < high else 0, TILE_COLUMNS):
        sums = load_tile(like, cell_of(mixed, height, column), TILE_COLUMNS)
        for number in range(low // PAGE_SIZE, (high - 1) // PAGE_SIZE + 1):
            first, page = number * PAGE_SIZE, cache + (pages[number] * stride + column)
            ahead = later_page(values, number + pages_ahead(cache)) + column * column_step
            page_weights = cell_of(weights, height, first)
            for slot in range(max(low - first, 0), min(high - first, PAGE_SIZE)):
                for vector in range(TILE_VECTORS):
                    prefetch(ahead + (slot * slot_step + vector * LANES))
                sums = add_outer(sums, page_weights + slot, TILE_COLUMNS, load_row(page + slot * head_dim, LANES))
        store_tile(cell_of(mixed, height, column), TILE_COLUMNS, sums)


@subroutine
def mix_piece(
    mixed: Floats, weights: Floats, height: int, count: int, values: Pages, view: View, columns: tuple[int, int]
) -> None:
    """The keys that a whole tile sees are mixed as a tile; those before and after them, query by query."""
    one_row, (num_tiles, rows) = load_row(mixed, LANES), register_tiles(count)
    lowest, highest = visible(view, 0)[0], visible(view, count - 1)[1]
    for query in range(count):
        first, own = query - query % rows, query * TILE_COLUMNS
        (low, high), (shared, _) = visible(view, query), _seen_by_all(view, first, min(rows, count - first))
        _mix(one_row, mixed + own, weights + own, height, values, low, min(shared, high), columns)
    for key in range(lowest - lowest % PAGE_SIZE, highest, BLOCK_KEYS):
        for tile in range(num_tiles):
            own, num_rows = tile * rows * TILE_COLUMNS, min(rows, count - tile * rows)
            low, high = _seen_by_all(view, tile * rows, num_rows)
            low, high = max(low, key), min(high, key + BLOCK_KEYS)
            with_tile(num_rows, _mix, (mixed + own, weights + own, height, values, low, high, columns))
    for query in range(count):
        first, own = query - query % rows, query * TILE_COLUMNS
        (_, high), (_, shared) = visible(view, query), _seen_by_all(view, first, min(rows, count - first))
        _mix(one_row, mixed + own, weights + own, height, values, shared, high, columns)
