"""Attention's two products, with an int8 cache. `int8_cache` gives their arithmetic."""

from ..constants import PAGE_SIZE
from ..functions import maximum
from ..int8_cache import WEIGHT_BLOCK, round_query, scaled_weights, store_rounded, weight_scales
from ..language.cpu.integers import as_row, scaled_sum
from ..language.cpu.pairs import add_pair_dots, load_byte_pairs
from ..language.cpu.target import TILE_VECTORS
from ..language.cpu.tiles import TILE_COLUMNS, Tile, load_tile, store_tile, with_tile
from ..language.pointers import Floats, Weights, prefetch
from ..language.primitive import inline, subroutine
from ..language.vectors import LANES, load, splat, store
from ..pages import scales_of
from .query_tiles import (
    BLOCK_KEYS,
    BLOCK_PAGES,
    QUERY_TILE,
    Pages,
    View,
    cell_of,
    later_page,
    moved,
    pages_ahead,
    register_tiles,
    visible,
)

assert BLOCK_KEYS == WEIGHT_BLOCK

_PAIRS = LANES // 2  # a page's rounded weights take so many of its scores' words. The block's scale is in the next


@inline
def load_query(target: Floats, source: Floats, spare: Floats, head_dim: int) -> None:
    """As pairs, and then its scale."""
    scale = round_query(spare, source, spare, head_dim)
    for pair in range(head_dim // 2):
        target[pair * QUERY_TILE] = spare[pair]
    target[head_dim // 2 * QUERY_TILE] = scale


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
    dots = zeros
    for pair in range(head_dim // 2):
        prefetch(ahead + pair * 2 * PAGE_SIZE)
        if TILE_VECTORS == 2:
            prefetch(further + pair * 2 * PAGE_SIZE)
        dots = add_pair_dots(dots, queries + pair * QUERY_TILE, 1, load_byte_pairs(keys + pair * 2 * PAGE_SIZE, apart))
    scales = as_row(load(scales_of(keys, head_dim)), load(scales_of(keys + apart, head_dim)))
    store_tile(scores, TILE_COLUMNS, scaled_sum(zeros, dots, queries + head_dim // 2 * QUERY_TILE, 1, scales))


@inline
def _round_weights(weights: Floats, height: int, keys: Pages, first: int, low: int, high: int) -> None:
    """One query's for one block, in place. Those of keys that it does not see become zero."""
    cache, pages, last, stride, head_dim, _ = keys
    peak, total = splat(0.0), splat(0.0)
    for number in range(BLOCK_PAGES):
        key = first + number * PAGE_SIZE
        cell, scales = (
            cell_of(weights, height, key),
            scales_of(cache + pages[min(key // PAGE_SIZE, last)] * stride, head_dim),
        )
        scaled = scaled_weights(load(cell), load(scales + PAGE_SIZE), key, low, high)
        store(cell, scaled)
        peak, total = maximum(scaled, peak), total + scaled
    scale, inverse = weight_scales(peak, total)
    for number in range(BLOCK_PAGES):
        cell = cell_of(weights, height, first + number * PAGE_SIZE)
        store_rounded(cell, load(cell), inverse)
    cell_of(weights, height, first)[_PAIRS] = scale


@inline
def _mix(
    zeros: Tile, mixed: Floats, weights: Floats, height: int, keys: Pages, first: int, columns: tuple[int, int]
) -> None:
    """One block. With all the columns, they take turns to fetch a later page in order, and with some, their own."""
    cache, pages, last, stride, head_dim, following = keys
    values, ones = cache + PAGE_SIZE * head_dim, as_row(splat(1.0), splat(1.0))
    column_step, pair_step = (PAGE_SIZE, 2 * TILE_COLUMNS) if columns[1] - columns[0] >= head_dim else (2, 2 * head_dim)
    for column in range(columns[0], columns[1], TILE_COLUMNS):
        dots = zeros
        for number in range(first // PAGE_SIZE, min(first // PAGE_SIZE + BLOCK_PAGES, last + 1)):
            page, cell = values + (pages[number] * stride + 2 * column), cell_of(weights, height, number * PAGE_SIZE)
            later = later_page((values, pages, last, stride, head_dim, following), number + pages_ahead(cache))
            ahead = later + column * column_step
            for pair in range(_PAIRS):
                prefetch(ahead + pair * pair_step)
                row = load_byte_pairs(page + pair * 2 * head_dim, 2 * LANES)
                dots = add_pair_dots(dots, cell + pair, TILE_COLUMNS, row)
        target, scales = cell_of(mixed, height, column), cell_of(weights, height, first) + _PAIRS
        sums = scaled_sum(load_tile(zeros, target, TILE_COLUMNS), dots, scales, TILE_COLUMNS, ones)
        store_tile(target, TILE_COLUMNS, sums)


@subroutine
def mix_piece(
    mixed: Floats, weights: Floats, height: int, count: int, values: Pages, view: View, columns: tuple[int, int]
) -> None:
    """A block of which a query sees nothing adds zero, which changes no bit."""
    (num_tiles, rows), lowest = register_tiles(count), visible(view, 0)[0]
    keys = moved(values, -PAGE_SIZE * values[4])
    for first in range(lowest - lowest % BLOCK_KEYS, visible(view, count - 1)[1], BLOCK_KEYS):
        for query in range(count):
            low, high = visible(view, query)
            _round_weights(weights + query * TILE_COLUMNS, height, keys, first, low, high)
        for tile in range(num_tiles):
            own = tile * rows * TILE_COLUMNS
            with_tile(min(rows, count - tile * rows), _mix, (mixed + own, weights + own, height, keys, first, columns))
