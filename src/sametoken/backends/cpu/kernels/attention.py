"""Causal attention over the paged cache.

Order: a score is one chain of fused multiply-adds over the head's width, then scaled. The softmax's sum puts key i
in lane i mod 16. An output is one chain over the keys, ascending, then divided by that sum.

In a page, each head has its keys as [width][16] and then its values as [16][width]. A *query* is one head of one
token, numbered `row * group + head within the group`, where a group is the heads that share their keys. A tile is
up to TILE_ROWS consecutive queries of one sequence. Slots that a query may not see can hold anything, so they are
selected away or never read.
"""

import math

from ...interface import PAGE_SIZE
from ..simd.compiler import Kernel
from ..simd.pointers import Floats, Ints, Weights, is_float16, prefetch
from ..simd.primitive import inline
from ..simd.target import TILE_ROWS, TILE_VECTORS
from ..simd.tiles import TILE_COLUMNS, Tile, add_outer, load_row, load_tile, store_tile, with_tile
from ..simd.vectors import LANES, Vec, lane, lane_max, lane_numbers, lane_sum, load, select, splat, store
from .functions import exp, float16_bits, maximum

assert PAGE_SIZE == LANES
assert TILE_VECTORS <= 2  # any two pages are some stride apart; three are not


def scratch_floats(head_width: int, sequence_length: int) -> int:
    return TILE_ROWS * (2 * (head_width + TILE_COLUMNS) + LANES + sequence_length + TILE_COLUMNS)


@inline
def _write(target: Weights, stride: int, source: Floats, width: int) -> None:
    if is_float16(target):
        for first in range(0, width, LANES):
            bits = float16_bits(load(source + first))
            for k in range(min(LANES, width - first)):
                target[(first + k) * stride] = lane(bits, k)
    else:
        for k in range(width):
            target[k * stride] = source[k]


@Kernel
def write_cache(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    keys: Floats,
    keys_stride: int,
    values: Floats,
    values_stride: int,
    indices: Ints,
    table_starts: Ints,
    page_tables: Ints,
    cache: Weights,
    page_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        page, slot = page_tables[table_starts[row] + indices[row] // PAGE_SIZE], indices[row] % PAGE_SIZE
        block = cache + (page * page_stride + head * 2 * PAGE_SIZE * width)
        _write(block + slot, PAGE_SIZE, keys + (row * keys_stride + head * width), width)
        _write(block + (PAGE_SIZE + slot) * width, 1, values + (row * values_stride + head * width), width)


@inline
def _score_at(scores: Floats, key: int) -> Floats:
    """Scores lie as [block of TILE_COLUMNS keys][query][key]."""
    return scores + (key // TILE_COLUMNS * TILE_COLUMNS * TILE_ROWS + key % TILE_COLUMNS)


@inline
def _visible(index: int, window: int) -> tuple[int, int]:
    return max(0, index + 1 - window), index + 1


@inline
def _score(
    zeros: Tile,
    queries: Floats,
    scores: Floats,
    cache: Weights,
    pages: Ints,
    stride: int,
    width: int,
    low: int,
    high: int,
) -> None:
    last = (high - 1) // PAGE_SIZE
    for key in range(low - low % TILE_COLUMNS, high, TILE_COLUMNS):
        number = key // PAGE_SIZE
        keys = cache + pages[number] * stride
        apart = (pages[min(number + 1, last)] - pages[number]) * stride
        ahead = cache + pages[min(number + TILE_VECTORS, last)] * stride
        further = cache + pages[min(number + 2 * TILE_VECTORS - 1, last)] * stride
        sums = zeros
        for k in range(width):
            prefetch(ahead + k * PAGE_SIZE)
            prefetch(keys + (width + k) * PAGE_SIZE)  # these pages' values
            if TILE_VECTORS == 2:
                prefetch(further + k * PAGE_SIZE)
                prefetch(keys + (apart + (width + k) * PAGE_SIZE))
            sums = add_outer(sums, queries + k * TILE_ROWS, 1, load_row(keys + k * PAGE_SIZE, apart))
        store_tile(_score_at(scores, key), TILE_COLUMNS, sums)


@inline
def _visible_scores(scores: Floats, key: int, low: int, high: int, scale: float) -> Vec:
    keys = lane_numbers() + key
    return select((keys >= low) & (keys < high), load(_score_at(scores, key)) * scale, -math.inf)


@inline
def _exponentiate(scores: Floats, low: int, high: int, scale: float) -> float:
    """Turn one query's scores into weights and return their sum."""
    largest, sums = splat(-math.inf), splat(0.0)
    for key in range(low - low % LANES, high, LANES):
        largest = maximum(_visible_scores(scores, key, low, high, scale), largest)
    peak = lane_max(largest)
    for key in range(low - low % LANES, high, LANES):
        weights = exp(_visible_scores(scores, key, low, high, scale) - peak)
        store(_score_at(scores, key), weights)
        sums += weights
    return lane_sum(sums)


@inline
def _mix(
    like: Tile,
    mixed: Floats,
    weights: Floats,
    cache: Weights,
    pages: Ints,
    stride: int,
    width: int,
    low: int,
    high: int,
) -> None:
    """Continue the chains in `mixed`, which lie as [block of TILE_COLUMNS][query][column], over keys low to high."""
    for column in range(0, width if low < high else 0, TILE_COLUMNS):
        sums = load_tile(like, mixed + column * TILE_ROWS, TILE_COLUMNS)
        for first in range(low - low % PAGE_SIZE, high, PAGE_SIZE):
            values = cache + (pages[first // PAGE_SIZE] * stride + PAGE_SIZE * width + column)
            page_weights = _score_at(weights, first)
            for slot in range(max(low - first, 0), min(high - first, PAGE_SIZE)):
                sums = add_outer(sums, page_weights + slot, TILE_COLUMNS, load_row(values + slot * width, LANES))
        store_tile(mixed + column * TILE_ROWS, TILE_COLUMNS, sums)


@Kernel
def attend(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    tile_starts: Ints,
    indices: Ints,
    table_starts: Ints,
    page_tables: Ints,
    layer_cache: Weights,
    stride: int,
    width: int,
    group: int,
    window: int,
    scale: float,
) -> None:
    """Items are tiles, and a part is one key-value head."""
    cache = layer_cache + head * 2 * PAGE_SIZE * width
    tile_size = (width + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS * TILE_ROWS
    queries, mixed, totals = scratch, scratch + tile_size, scratch + 2 * tile_size
    scores = totals + LANES
    one_row = load_row(scratch, LANES)
    for tile in range(start, stop):
        first, count = tile_starts[tile], tile_starts[tile + 1] - tile_starts[tile]
        pages = page_tables + table_starts[first // group]
        for query in range(count):
            source = x + ((first + query) // group * x_stride + (head * group + (first + query) % group) * width)
            for k in range(width):
                queries[k * TILE_ROWS + query] = source[k]
        for k in range(0, tile_size, LANES):
            store(mixed + k, 0.0)

        lowest, shared_high = _visible(indices[first // group], window)
        shared_low, highest = _visible(indices[(first + count - 1) // group], window)
        shared_high = max(shared_low, shared_high)
        with_tile(count, _score, (queries, scores, cache, pages, stride, width, lowest, highest))

        # The keys that every query sees are mixed as a tile; those before and after them, query by query.
        for query in range(count):
            low, high = _visible(indices[(first + query) // group], window)
            own = query * TILE_COLUMNS
            totals[query] = _exponentiate(scores + own, low, high, scale)
            _mix(one_row, mixed + own, scores + own, cache, pages, stride, width, low, min(shared_low, high))
        with_tile(count, _mix, (mixed, scores, cache, pages, stride, width, shared_low, shared_high))
        for query in range(count):
            low, high = _visible(indices[(first + query) // group], window)
            own = query * TILE_COLUMNS
            _mix(one_row, mixed + own, scores + own, cache, pages, stride, width, shared_high, high)
            target = y + ((first + query) // group * y_stride + (head * group + (first + query) % group) * width)
            for column in range(0, width, TILE_COLUMNS):
                for k in range(min(TILE_COLUMNS, width - column)):
                    target[column + k] = mixed[column * TILE_ROWS + own + k] / totals[query]
