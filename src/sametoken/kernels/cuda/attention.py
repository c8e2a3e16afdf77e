"""Attention over the paged cache, with the orders of `kernels.cpu.attention`.

A *query* is one head of one token, and a *query tile* is up to QUERY_TILE consecutive queries with one page table. A
block takes a *piece* of a tile, as much as its shared memory holds, and its queries share one reading of the pages.

No weight can be computed before the largest score is known, so `attend_tiles` makes two *sweeps* over the keys. The
first finds that score. The second mixes the values, and computes the scores again unless they all fit in shared memory.
So it needs no workspace, however long the sequence is.

A few long sequences would leave most of a GPU idle. Their first sweep is split by keys among many blocks, which write
their scores to a workspace, and `attention_outputs` takes the place of the second.
"""

import functools
from typing import Any

from ..constants import PAGE_SIZE
from ..language.across_lanes import lane_max
from ..language.compiler import BlockKernel
from ..language.cuda.blocks import float_registers, group_index, opaque, sync_block, word_registers
from ..language.loops import unrolled
from ..language.pointers import Floats, Ints, Longs, Weights, as_ints, is_int8
from ..language.primitive import inline
from ..language.vectors import LANES, load, store_private
from ..pages import head_of
from .attention_chains import MAX_QUERIES_PER_GROUP, Product, continue_queries, continue_query
from .attention_queries import (
    HEAD,
    QUERY,
    ROW,
    Softmax,
    bounds_of,
    find_peak,
    finish_scores,
    note_largest,
    open_record,
    outputs_of,
    visible,
    weigh_scores,
    write_outputs,
)
from .attention_stages import (
    BLOCK_KEYS,
    NUM_FETCHED,
    NUM_GROUPS,
    STAGE_COLUMNS,
    STAGE_FLOATS,
    STAGE_ROWS,
    Pages,
    fetch_keys,
    fetch_scales,
    fetch_values,
    in_elements,
    put_fetched,
)

QUERY_TILE = NUM_GROUPS * MAX_QUERIES_PER_GROUP
MAX_SPLITS = 64
"""In the workspace, a query has the largest score of each split, and then its scores from its tile's first block on."""


@inline
def split_scores_of(workspace: Floats, floats_per_head: int, num_rows: Longs, row: int, head: int) -> Floats:
    """The batch's rows share the workspace evenly."""
    return workspace + (head * floats_per_head + row * (floats_per_head // num_rows[0] // LANES * LANES))


@inline
def first_block(row_indices: Ints, row: int, window: int) -> int:
    """The first key of the block in which a row's window begins."""
    return visible(row_indices, row, window)[0] // BLOCK_KEYS * BLOCK_KEYS


@inline
def _multiply(cache: Weights, product: Product, piece: Any, key: int, num_links: int, is_edge: bool) -> None:
    """At an edge, some of the queries do not see all of the block's keys."""
    records, record_floats, _, _, count = piece
    if is_edge or num_links % 4:
        for query in range(opaque(group_index()), count, NUM_GROUPS):
            low, high = bounds_of(records + query * record_floats) if is_edge else (key, key + num_links)
            continue_query(cache, product, query, max(low - key, 0), min(high - key, num_links))
    elif group_index() + NUM_GROUPS < count:
        continue_queries(cache, product, count, num_links, MAX_QUERIES_PER_GROUP)
    elif group_index() < count:
        continue_queries(cache, product, count, num_links, 1)


@inline
def _sweep(stage: Floats, piece: Any, pages: Pages, keys: Any, value_dim: int, softmax: Softmax, split: Any) -> None:
    """Each block of keys takes a stage for every 64 elements of a key, and then one for every 64 columns of a value.

    `piece` is the records and their stride, the scores and their stride, and the number of queries. `keys` is the
    bounds of the keys to sweep, and of those that all the queries see. `split` is whether the scores go to the
    workspace, where key 0 would lie in it, and what else `split_scores_of` takes.
    """
    (records, record_floats, table, table_stride, count), (first, end, common_low, common_high) = piece, keys
    cache, head_dim, is_split = pages[0], pages[4], split[0]
    depth = in_elements(cache, head_dim)
    num_key_stages = (depth + STAGE_ROWS - 1) // STAGE_ROWS
    num_stages = num_key_stages + (value_dim + STAGE_COLUMNS - 1) // STAGE_COLUMNS
    are_kept = not is_split and end - first <= table_stride // BLOCK_KEYS * BLOCK_KEYS
    sweep, key, number, next_sweep, next_key, next_number = -1, first, 0, 0, first, 0
    while True:
        fetched, scales = word_registers(NUM_FETCHED), float_registers(4)
        is_last = next_sweep == (1 if is_split else 2)
        if not is_last and next_number < num_key_stages:
            fetch_keys(fetched, pages, next_key, next_number * STAGE_ROWS, depth - next_number * STAGE_ROWS)
        elif not is_last:
            fetch_values(fetched, pages, next_key, (next_number - num_key_stages) * STAGE_COLUMNS)

        if sweep >= 0 and group_index() < count:
            blocks, are_outputs = table + (key - first if are_kept else 0), number >= num_key_stages
            if number == num_key_stages:
                fetch_scales(scales, pages, key, 4, True)
            for query in range(opaque(group_index()), count if number == num_key_stages else 0, NUM_GROUPS):
                record = records + query * record_floats
                if key == first:
                    find_peak(record, softmax)
                weigh_scores(cache, record, blocks + query * table_stride, key, scales, softmax)
            if are_outputs:
                outputs = outputs_of(records, head_dim) + (number - num_key_stages) * STAGE_COLUMNS
                product: Product = (outputs, record_floats, blocks, table_stride, stage, number == 0, are_outputs)
                num_links = in_elements(cache, BLOCK_KEYS)
            else:
                queries = records + (QUERY + number * STAGE_ROWS)
                product = (blocks, table_stride, queries, record_floats, stage, number == 0, are_outputs)
                num_links = min(depth - number * STAGE_ROWS, STAGE_ROWS)
            is_edge = are_outputs and not is_int8(cache) and (key < common_low or key + BLOCK_KEYS > common_high)
            _multiply(cache, product, piece, key, num_links, is_edge)
            if number == num_key_stages - 1:
                fetch_scales(scales, pages, key, 4, False)
            for query in range(opaque(group_index()), count if number == num_key_stages - 1 else 0, NUM_GROUPS):
                record, block = records + query * record_floats, blocks + query * table_stride
                finish_scores(cache, record, block, key, scales, softmax)
                if sweep == 0:
                    note_largest(record, block, key)
                if is_split:
                    target = split_scores_of(split[1], split[2], split[3], as_ints(record)[ROW], as_ints(record)[HEAD])
                    for offset in unrolled(range(0, BLOCK_KEYS, PAGE_SIZE)):
                        store_private(target + (key + offset), load(block + offset))

        sync_block()
        if is_last:
            break
        put_fetched(stage, fetched, cache, pages[5] != 0 and next_number < num_key_stages)
        sync_block()
        sweep, key, number = next_sweep, next_key, next_number
        next_number += 1
        if next_number == (num_stages if sweep else num_key_stages):
            next_sweep, next_key = (sweep, key + BLOCK_KEYS) if key + BLOCK_KEYS < end else (sweep + 1, first)
            next_number = num_key_stages if next_sweep and are_kept else 0


@functools.partial(BlockKernel, num_groups=NUM_GROUPS)
def attend_tiles(
    tile: int,
    stop: int,
    part: int,
    shared: Floats,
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
    is_latent: int,
    queries_per_kv: int,
    window: int,
    scale: float,
    softcap: float,
    sinks: Floats,
    workspace: Floats,
    floats_per_head: int,
    num_rows: Longs,
    num_splits: int,
    num_pieces: int,
    biases: Floats,
    reach: int,
    own_indices: Ints,
    height: int,
    record_floats: int,
    table_floats: int,
) -> None:
    """Items are query tiles, and parts are [key-value head][split][piece]. A piece has up to `height` queries.

    With one split it writes the outputs. Shared memory holds a stage, a table of scores, and the queries' records.
    """
    kv_head, split = part // num_pieces // num_splits, part // num_pieces % num_splits
    table, records = shared + STAGE_FLOATS, shared + (STAGE_FLOATS + table_floats)
    cache, softmax = head_of(layer_cache, kv_head, head_dim), (scale, softcap, sinks, biases, reach, own_indices)
    tile_first, tile_end = tile_starts[tile] + 0, tile_starts[tile + 1] + 0
    origin = first_block(row_indices, tile_first // queries_per_kv, window)
    for first in range(tile_first + part % num_pieces * height, tile_end, num_pieces * height):
        count = min(tile_end - first, height)
        first_row, last_row = first // queries_per_kv, (first + count - 1) // queries_per_kv
        common_low, end = visible(row_indices, last_row, window)
        pages = (cache, page_tables + table_starts[first_row], (end - 1) // PAGE_SIZE, stride, head_dim, is_latent)
        low = first_block(row_indices, first_row, window)
        share = (end - low + num_splits * BLOCK_KEYS - 1) // (num_splits * BLOCK_KEYS) * BLOCK_KEYS
        low, high = low + split * share, min(low + (split + 1) * share, end)
        for query in range(opaque(group_index()), count, NUM_GROUPS):
            row, head = (first + query) // queries_per_kv, kv_head * queries_per_kv + (first + query) % queries_per_kv
            own_low, own_high = visible(row_indices, row, window)
            source, place = x + (row * x_stride + head * head_dim), (row, head, own_low, own_high)
            open_record(cache, records + query * record_floats, source, opaque(head_dim), opaque(value_dim), place)
        if low < high:
            table_stride = (table_floats // count // LANES - 1 | 1) * LANES  # an odd number of vectors
            piece, keys = (
                (records, record_floats, table, table_stride, count),
                (low, high, common_low, row_indices[first_row] + 1),
            )
            to_workspace = (num_splits > 1, workspace + (MAX_SPLITS - origin), floats_per_head, num_rows)
            _sweep(shared, piece, pages, keys, value_dim, softmax, to_workspace)
        for query in range(opaque(group_index()), count, NUM_GROUPS):
            record = records + query * record_floats
            if num_splits > 1:
                row, head = as_ints(record)[ROW] + 0, as_ints(record)[HEAD] + 0
                split_scores_of(workspace, floats_per_head, num_rows, row, head)[split] = lane_max(load(record))
            else:
                write_outputs(record, y, y_stride, head_dim, value_dim, sinks)
