"""Attention's outputs from scores in the workspace, split by columns among many blocks.

An output is one chain over all the keys, so its time is that of one link after another. Each thread therefore has a
single chain, and a stage is 16 columns of a long block of keys, which lasts about as long as the next takes to arrive.
"""

import functools
import math

from ..constants import PAGE_SIZE
from ..functions import maximum
from ..language.compiler import BlockKernel
from ..language.cuda.blocks import float_registers, group_index, lane_index, sync_block, word_registers
from ..language.loops import unrolled, unrolled_by
from ..language.partial import store_first
from ..language.pointers import Floats, Ints, Longs, Weights, is_int8
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, fma, load, splat
from ..pages import head_of
from ..reductions import load_or
from ..softmax import peak_of, total_of
from .attention import MAX_SPLITS, first_block, split_scores_of
from .attention_chains import add_int8_block, continue_column, weigh_block
from .attention_queries import final_scale, visible
from .attention_stages import (
    BLOCK_KEYS,
    LONG_BLOCK_KEYS,
    NUM_FETCHED,
    NUM_GROUPS,
    ROW_FLOATS,
    STAGE_FLOATS,
    fetch_long_values,
    fetch_scales,
    put_fetched,
)

_NUM_PAGES = LONG_BLOCK_KEYS // PAGE_SIZE
_WEIGHT_FLOATS = LONG_BLOCK_KEYS + LANES
SHARED_FLOATS = STAGE_FLOATS + NUM_GROUPS * _WEIGHT_FLOATS


@inline
def _mix(cache: Weights, total: Vec, weights: Floats, stage: Floats, low: int, high: int) -> Vec:
    """Continues a chain over the staged keys from `low` to `high`."""
    if is_int8(cache):
        for block in range(low // BLOCK_KEYS, (high + BLOCK_KEYS - 1) // BLOCK_KEYS):
            pairs, num_rows = weights + block * BLOCK_KEYS, BLOCK_KEYS // 8
            dots = continue_column(cache, splat(0.0), pairs, stage, block * num_rows, num_rows)
            total = add_int8_block(dots, pairs, total)
        return total
    if low == 0 and high > 0:
        total, low = continue_column(cache, total, weights, stage, 0, high // 4), high // 4 * 4
    for key in unrolled_by(4, range(low, high)):
        total = fma(weights[key], stage[key // 4 * ROW_FLOATS + 4 * lane_index() + key % 4], total)
    return total


@functools.partial(BlockKernel, num_groups=NUM_GROUPS)
def attention_outputs(
    tile: int,
    stop: int,
    part: int,
    stage: Floats,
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
) -> None:
    """Items are query tiles, and parts are [key-value head][vector of columns][piece]. A group takes one query."""
    num_vectors, scale = (value_dim + LANES - 1) // LANES, final_scale(scale, softcap)
    kv_head, column = part // num_pieces // num_vectors, part // num_pieces % num_vectors * LANES
    cache, weights = head_of(layer_cache, kv_head, head_dim), stage + (STAGE_FLOATS + group_index() * _WEIGHT_FLOATS)
    tile_first, tile_end = tile_starts[tile] + 0, tile_starts[tile + 1] + 0
    origin = first_block(row_indices, tile_first // queries_per_kv, window)
    for first in range(tile_first + part % num_pieces * NUM_GROUPS, tile_end, num_pieces * NUM_GROUPS):
        last = min(first + NUM_GROUPS, tile_end) - 1
        has_query, query = first + group_index() <= last, min(first + group_index(), last)
        row, head = query // queries_per_kv, kv_head * queries_per_kv + query % queries_per_kv
        (low, high), end = visible(row_indices, row, window), row_indices[last // queries_per_kv] + 1
        pages = (cache, page_tables + table_starts[row], (end - 1) // PAGE_SIZE, stride, head_dim, is_latent)
        source = split_scores_of(workspace, floats_per_head, num_rows, row, head)
        largest, sums, total = splat(-math.inf), splat(0.0), splat(0.0)
        for split in unrolled(range(0, MAX_SPLITS, LANES)):
            largest = maximum(load_or(source, split, num_splits, -math.inf), largest)
        peak, start = peak_of(largest, scale, sinks[head]), first_block(row_indices, first // queries_per_kv, window)
        for key in range(start - LONG_BLOCK_KEYS, end, LONG_BLOCK_KEYS):
            fetched, following = word_registers(NUM_FETCHED), key + LONG_BLOCK_KEYS
            scores, scales = float_registers(_NUM_PAGES), float_registers(_NUM_PAGES)
            if following < end:
                fetch_long_values(fetched, pages, following, column)
                if has_query:
                    fetch_scales(scales, pages, following, _NUM_PAGES, True)
                    for number in unrolled(range(_NUM_PAGES)):
                        scores[number] = load(source + (MAX_SPLITS + following - origin + number * PAGE_SIZE))
            if has_query and key >= start:
                total = _mix(cache, total, weights, stage, max(low - key, 0), min(high - key, LONG_BLOCK_KEYS))
            if has_query and following < end:
                for offset in unrolled(range(0, LONG_BLOCK_KEYS, BLOCK_KEYS)):
                    view = (offset // PAGE_SIZE, following + offset, low, high, scale, peak)
                    sums = weigh_block(cache, weights + offset, scores, scales, view, sums)
            sync_block()
            if following < end:
                put_fetched(stage, fetched, cache, False)
            sync_block()
        if has_query:
            target = y + (row * y_stride + head * value_dim + column)
            store_first(target, total / total_of(sums, sinks[head], peak), value_dim - column)
