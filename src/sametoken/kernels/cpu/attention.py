"""Causal attention over the paged cache.

Order: `float_attention` and `int8_attention` give that of the two products, and `latent_attention` keeps the former's.
`kernels.softmax` gives that of the weights and their sum. An output is divided by that sum at the end.

A *query* is one head of one token, and a *query tile* is up to QUERY_TILE consecutive queries. It is taken in *pieces*,
whose queries share one reading of the pages: first the prefix that all its sequences have in common, and then the rest
of each sequence. A piece is computed as several register tiles. Slots that a query may not see can hold anything, and a
page that has left the window may belong to another sequence, so they are selected away or never read.

When there are too few tiles and heads for the threads, the work is split in two steps: the scores by keys, and then the
outputs by columns. Neither cuts a chain.
"""

from typing import Any

from ..constants import PAGE_SIZE
from ..language.compiler import Kernel
from ..language.cpu.target import TILE_VECTORS
from ..language.cpu.tiles import TILE_COLUMNS, with_tile
from ..language.pointers import Floats, Ints, Longs, Weights, as_address, as_longs, if_int8, is_int8, prefetch
from ..language.primitive import inline, subroutine
from ..language.vectors import LANES, load, store
from ..pages import head_of, head_size, scales_of
from ..softmax import bias_of
from . import float_attention, int8_attention, latent_attention
from .query_tiles import (
    BLOCK_KEYS,
    BLOCK_PAGES,
    MAX_PAGES_AHEAD,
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
from .softmax import add_bias, exponentiate

assert PAGE_SIZE == LANES
assert TILE_VECTORS <= 2  # any two pages are some stride apart; three are not

WHOLE, SCORES, OUTPUTS = range(3)
"""What a step of `attend` computes."""

_MIN_KEYS_TO_SPLIT = 128
_PIECE_WORDS = 4  # its first query, its number of queries, and the bounds of its keys
_FOLLOWING = _PIECE_WORDS * (QUERY_TILE + 1)
_HEADER_FLOATS = 18 * LANES  # the pieces, the pages that follow one, and each query's index and total
assert 2 * (_FOLLOWING + MAX_PAGES_AHEAD + 1) + 2 * QUERY_TILE <= _HEADER_FLOATS


def score_floats(sequence_length: int) -> int:
    return (QUERY_TILE + 1) * -(-sequence_length // BLOCK_KEYS) * BLOCK_KEYS


def scratch_floats(head_dim: int, sequence_length: int) -> int:
    return _HEADER_FLOATS + 2 * score_floats(head_dim) + score_floats(sequence_length) + head_dim


@inline
def _regions(scratch: Floats, head_dim: int) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Indices, totals, queries as [k][QUERY_TILE], outputs and scores."""
    size = (head_dim + TILE_COLUMNS - 1) // TILE_COLUMNS * TILE_COLUMNS * (QUERY_TILE + 1)
    queries = scratch + _HEADER_FLOATS
    return queries + -2 * QUERY_TILE, queries + -QUERY_TILE, queries, queries + size, queries + 2 * size


@inline
def _share(low: int, high: int, split: int, num_splits: int) -> tuple[int, int]:
    """One of several runs of whole blocks of TILE_COLUMNS, which cover `low` to `high`."""
    first, count = low // TILE_COLUMNS, (high + TILE_COLUMNS - 1) // TILE_COLUMNS - low // TILE_COLUMNS
    return (first + split * count // num_splits) * TILE_COLUMNS, (
        first + (split + 1) * count // num_splits
    ) * TILE_COLUMNS


@inline
def _common_keys(rows: tuple[int, int], indices: Ints, table_starts: Ints, page_tables: Ints, window: int) -> int:
    """How many first keys all these rows see in the same pages, in whole blocks. With one sequence it is 0."""
    first, last = rows
    pages, num_pages = page_tables + table_starts[first], (indices[first] + 1) // PAGE_SIZE
    if table_starts[first] == table_starts[last]:
        return 0
    for row in range(first, last + 1):
        num_pages = min(num_pages, (indices[row] + 1) // PAGE_SIZE) if indices[row] < window else 0
        if row > first and table_starts[row] != table_starts[row - 1]:
            own, limit, num_pages = page_tables + table_starts[row], num_pages, 0
            while num_pages < limit and own[num_pages] == pages[num_pages]:
                num_pages += 1
    return int(num_pages // BLOCK_PAGES * BLOCK_KEYS)


@inline
def _list_pieces(pieces: Longs, first: int, count: int, queries_per_kv: int, table_starts: Ints, common: int) -> int:
    """Returns their number."""
    pieces[0], pieces[1], pieces[2], pieces[3] = 0, count, 0, common
    num_pieces, query = int(common > 0), 0
    while query < count:
        table, end = table_starts[(first + query) // queries_per_kv], query + 1
        while end < count and table_starts[(first + end) // queries_per_kv] == table:
            end += 1
        piece = pieces + num_pieces * _PIECE_WORDS
        piece[0], piece[1], piece[2], piece[3] = query, end - query, common, 1 << 31
        num_pieces, query = num_pieces + 1, end
    return num_pieces


@subroutine
def _score_piece(queries: Floats, scores: Floats, height: int, count: int, keys: Pages, low: int, high: int) -> None:
    (cache, pages, last, stride, head_dim, _), (num_tiles, rows) = keys, register_tiles(count)
    for key in range(low, high, TILE_COLUMNS):
        number = key // PAGE_SIZE
        page, apart = cache + pages[number] * stride, (pages[min(number + 1, last)] - pages[number]) * stride
        later = number + pages_ahead(cache)
        ahead, further = later_page(keys, later), later_page(keys, later + 1)
        if is_int8(cache):
            for line in range(2 * TILE_VECTORS):
                scales = scales_of(cache + pages[min(later + line // 2, last)] * stride, head_dim)
                prefetch(scales + line % 2 * PAGE_SIZE)
        for tile in range(num_tiles):
            target = cell_of(scores, height, key) + tile * rows * TILE_COLUMNS
            arguments = (queries + tile * rows, target, page, apart, ahead, further, head_dim)
            with_tile(
                min(rows, count - tile * rows), if_int8(cache, int8_attention.score, float_attention.score), arguments
            )


@inline
def _piece(piece: Longs, indices: Floats, window: int, head: Pages, tables: Any) -> tuple[Pages, View]:
    """`head` has all the page tables. `tables` is their starts, the tile's first query and `queries_per_kv`."""
    (cache, page_tables, _, stride, head_dim, following), (table_starts, first, queries_per_kv) = head, tables
    view = (indices + piece[0], window, piece[2], piece[3])
    pages, last = page_tables + table_starts[(first + piece[0]) // queries_per_kv], visible(view, piece[1] - 1)[1] - 1
    return (cache, pages, last // PAGE_SIZE, stride, head_dim, following), view


@inline
def _note_following(piece: tuple[Pages, View], offset: int) -> None:
    """The first pages of this piece are read next, from `offset` on."""
    (cache, pages, last, stride, _, following), view = piece
    first = visible(view, 0)[0] // PAGE_SIZE
    for index in range(pages_ahead(cache) + 1):
        following[index] = as_address(cache + (pages[min(first + index, last)] * stride + offset))


@Kernel
def attend(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    tile_starts: Ints,
    row_indices: Ints,
    table_starts: Ints,
    page_tables: Ints,
    layer_cache: Weights,
    stride: int,
    head_dim: int,
    value_dim: int,
    score_latent: int,
    queries_per_kv: int,
    window: int,
    scale: float,
    softcap: float,
    sinks: Floats,
    biases: Floats,
    reach: int,
    own_indices: Ints,
    stage: int,
    num_splits: int,
    split_scores: Floats,
    head_floats: int,
    tile_floats: int,
) -> None:
    """Items are query tiles, and a part is a split of one key-value head. `split_scores` is [head][tile][scores].

    With a latent cache, `score_latent` is the address of the kernel for its scores, whose scratch comes first.
    """
    head, split = part // num_splits, part % num_splits
    header = scratch + (latent_attention.SCRATCH_FLOATS if score_latent else 0)
    indices, totals, queries, mixed, weights = _regions(header, head_dim)
    pieces, cache = as_longs(as_address(header)), head_of(layer_cache, head, head_dim)
    all_pages, first_head = (cache, page_tables, 0, stride, head_dim, pieces + _FOLLOWING), head * queries_per_kv
    to_values, to_next_head = 0 if score_latent else PAGE_SIZE * head_dim, head_size(cache, head_dim)
    load_query = if_int8(cache, int8_attention.load_query, float_attention.load_query)
    mix_piece = if_int8(cache, int8_attention.mix_piece, float_attention.mix_piece)
    for query_tile in range(start, stop):
        first, count = tile_starts[query_tile], tile_starts[query_tile + 1] - tile_starts[query_tile]
        rows, height = (first // queries_per_kv, (first + count - 1) // queries_per_kv), count | 1
        common = _common_keys(rows, row_indices, table_starts, page_tables, window)
        num_pieces = _list_pieces(pieces, first, count, queries_per_kv, table_starts, common)
        scores = weights if stage == WHOLE else split_scores + (head * head_floats + query_tile * tile_floats)
        tables = (table_starts, first, queries_per_kv)

        for query in range(count):
            row, member = (first + query) // queries_per_kv, (first + query) % queries_per_kv
            indices[query], source = row_indices[row], x + (row * x_stride + (first_head + member) * head_dim)
            if stage != OUTPUTS:
                load_query(queries + query, source, weights, head_dim)
        for number in range(0 if stage == OUTPUTS else num_pieces):
            piece = pieces + number * _PIECE_WORDS
            keys, view = _piece(piece, indices, window, all_pages, tables)
            following = _piece(pieces + (number + 1) % num_pieces * _PIECE_WORDS, indices, window, all_pages, tables)
            _note_following(following, 0 if number + 1 < num_pieces else to_values)
            own = scores + piece[0] * TILE_COLUMNS
            low, high = _share(visible(view, 0)[0], visible(view, piece[1] - 1)[1], split, num_splits)
            if score_latent:
                operands = (queries + piece[0], own, height, piece[1], *keys)
                latent_attention.score_piece(score_latent, low, high, scratch, operands)
            else:
                _score_piece(queries + piece[0], own, height, piece[1], keys, low, high)
        if stage == SCORES:
            continue

        columns = _share(0, value_dim, split, num_splits)
        for query in range(count):
            row, member = (first + query) // queries_per_kv, (first + query) % queries_per_kv
            (low, high), own = visible((indices, window, 0, 1 << 31), query), weights + query * TILE_COLUMNS
            for key in range(low - low % LANES, high if stage == OUTPUTS else 0, LANES):
                store(cell_of(own, height, key), load(cell_of(scores, height, key) + query * TILE_COLUMNS))
            add_bias(own, height, low, high, bias_of(biases, first_head + member, reach, own_indices[row]))
            totals[query] = exponentiate(own, height, low, high, scale, softcap, sinks[first_head + member])
            for k in range(columns[0], columns[1], LANES):
                store(cell_of(mixed, height, k) + query * TILE_COLUMNS, 0.0)
        for number in range(num_pieces):
            piece = pieces + number * _PIECE_WORDS
            (keys, view), offset = _piece(piece, indices, window, all_pages, tables), piece[0] * TILE_COLUMNS
            following = _piece(pieces + (number + 1) % num_pieces * _PIECE_WORDS, indices, window, all_pages, tables)
            _note_following(following, to_values if number + 1 < num_pieces else to_next_head)
            mix_piece(mixed + offset, weights + offset, height, piece[1], moved(keys, to_values), view, columns)
        for query in range(count):
            row, member = (first + query) // queries_per_kv, (first + query) % queries_per_kv
            target = y + (row * y_stride + (first_head + member) * value_dim)
            for column in range(columns[0], columns[1], TILE_COLUMNS):
                source = cell_of(mixed, height, column) + query * TILE_COLUMNS
                for k in range(min(TILE_COLUMNS, value_dim - column)):
                    target[column + k] = source[k] / totals[query]


@Kernel
def choose_split(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    num_tiles: Longs,
    tile_starts: Ints,
    row_indices: Ints,
    queries_per_kv: int,
    max_tiles: int,
    counts: Longs,
) -> None:
    """The tiles go to `counts[0]`, for one step, or to `counts[1]`, for two."""
    is_split = False
    for row in range(tile_starts[num_tiles[0]] // queries_per_kv if num_tiles[0] <= max_tiles else 0):
        is_split |= row_indices[row] >= _MIN_KEYS_TO_SPLIT
    counts[0], counts[1] = (0, num_tiles[0]) if is_split else (num_tiles[0], 0)
