"""Attention over pages. A layer's cache is [page, keys or values, head, slot, head_dim].

The queries that read one key-value head are numbered row by row, and a program takes a query tile: consecutive ones
from one sequence. It walks the keys in blocks that are counted from the sequence's first token, with a running
softmax. A block that a query cannot see multiplies its sums by one and adds zeros. So a query's result is the same in
every tile, whether that holds a prompt, a single token or a draft.
"""

import triton
import triton.language as tl

from ... import cache_spec
from .rowwise import ROWS

PAGE_SIZE = tl.constexpr(cache_spec.PAGE_SIZE)
_INFINITY, _FLOAT16_MAX = tl.constexpr(float("inf")), tl.constexpr(65504.0)


@triton.jit
def _key_offsets(
    table: tl.tensor, index: tl.tensor, exists: tl.tensor, NUM_KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    page = tl.load(table + index // PAGE_SIZE, exists, 0).to(tl.int64)
    return ((page * 2 * NUM_KV_HEADS + tl.program_id(1)) * PAGE_SIZE + index % PAGE_SIZE) * HEAD_DIM


@triton.jit
def _in_range_of(values: tl.tensor, cache: tl.tensor) -> tl.tensor:
    if cache.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -_FLOAT16_MAX, _FLOAT16_MAX)
    return values


@triton.jit
def write_cache(
    count: tl.tensor,
    keys: tl.tensor,
    keys_stride: int,
    values: tl.tensor,
    values_stride: int,
    indices: tl.tensor,
    table_starts: tl.tensor,
    page_tables: tl.tensor,
    cache: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Every stored value is finite, because earlier queries of its query tile multiply it by zero.

    A token with a NaN or an infinity gets a NaN key in its place, which reaches only the queries that can see it.
    """
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)[None, :]
    is_row = rows < tl.load(count)
    exists, columns = is_row[:, None] & (lanes < HEAD_DIM), tl.program_id(1) * HEAD_DIM + lanes
    key = tl.load(keys + rows.to(tl.int64)[:, None] * keys_stride + columns, exists, 0.0)
    value = tl.load(values + rows.to(tl.int64)[:, None] * values_stride + columns, exists, 0.0)
    is_finite = (tl.abs(key) < _INFINITY) & (tl.abs(value) < _INFINITY)
    table, index = page_tables + tl.load(table_starts + rows, is_row, 0), tl.load(indices + rows, is_row, 0)
    slots = cache + _key_offsets(table, index, is_row, NUM_KV_HEADS, HEAD_DIM)[:, None] + lanes
    tl.store(slots, tl.where(is_finite, _in_range_of(key, cache), float("nan")), exists)
    tl.store(slots + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, tl.where(is_finite, _in_range_of(value, cache), 0.0), exists)


@triton.jit
def attend(
    count: tl.tensor,
    queries: tl.tensor,
    queries_stride: int,
    y: tl.tensor,
    y_stride: int,
    tile_starts: tl.tensor,
    indices: tl.tensor,
    table_starts: tl.tensor,
    page_tables: tl.tensor,
    cache: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    QUERIES_PER_KV: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`count` is of query tiles. Products have the cache's type; for float32, three TF32 products stand for one."""
    if tl.program_id(0) >= tl.load(count):
        return
    first, stop = tl.load(tile_starts + tl.program_id(0)), tl.load(tile_starts + tl.program_id(0) + 1)
    numbers, lanes = first + tl.arange(0, QUERY_TILE), tl.arange(0, LANES)[None, :]
    rows = (tl.minimum(numbers, stop - 1) // QUERIES_PER_KV).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * QUERIES_PER_KV + numbers % QUERIES_PER_KV)[:, None] * HEAD_DIM + lanes
    query = tl.load(queries + rows * queries_stride + columns, lanes < HEAD_DIM, 0.0).to(cache.dtype.element_ty)
    own_index, table = tl.load(indices + rows), page_tables + tl.load(table_starts + first // QUERIES_PER_KV)
    oldest_key, last_key = 0, tl.load(indices + (stop - 1) // QUERIES_PER_KV)
    if WINDOW is not None:
        oldest_key = tl.maximum(tl.load(indices + first // QUERIES_PER_KV) - WINDOW + 1, 0)

    largest, total = tl.full((QUERY_TILE,), -_INFINITY, tl.float32), tl.zeros((QUERY_TILE,), tl.float32)
    mixed = tl.zeros((QUERY_TILE, LANES), tl.float32)
    for block in range(oldest_key // BLOCK * BLOCK, last_key + 1, BLOCK):
        index = block + tl.arange(0, BLOCK)
        is_held = (index >= oldest_key) & (index <= last_key)  # pages that have left the window were freed
        slots = cache + _key_offsets(table, index, is_held, NUM_KV_HEADS, HEAD_DIM)[:, None] + lanes
        is_written = is_held[:, None] & (lanes < HEAD_DIM)
        is_seen = index[None, :] <= own_index
        if WINDOW is not None:
            is_seen &= index[None, :] > own_index - WINDOW
        scores = tl.dot(query, tl.trans(tl.load(slots, is_written, 0.0)), input_precision="tf32x3")
        scores = tl.where(is_seen, scores * scale, -_INFINITY)
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shift = tl.where(new_largest == -_INFINITY, 0.0, new_largest)
        weights = tl.exp(scores - shift[:, None])
        decay = tl.where(largest == new_largest, 1.0, tl.exp(largest - shift))
        values = tl.load(slots + NUM_KV_HEADS * PAGE_SIZE * HEAD_DIM, is_written, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="tf32x3")
        largest, total = new_largest, total * decay + tl.sum(weights, 1)
    tl.store(y + rows * y_stride + columns, mixed / total[:, None], (numbers < stop)[:, None] & (lanes < HEAD_DIM))
