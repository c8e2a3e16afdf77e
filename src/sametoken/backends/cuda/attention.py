"""The steps of attention on a GPU, and the choice among them for each size of batch."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...errors import ModelError
from ...kernels.constants import LANES
from ...kernels.cuda import attention_outputs
from ...kernels.cuda.attention import MAX_SPLITS, attend_tiles
from ...kernels.cuda.attention import QUERY_TILE as QUERY_TILE
from ...kernels.cuda.attention_queries import record_floats
from ...kernels.cuda.attention_stages import BLOCK_KEYS, LONG_BLOCK_KEYS, NUM_GROUPS, STAGE_FLOATS
from ..cache_spec import Heads
from ..steps import Array, BatchSize, Count, Step
from ..target import Attention
from .device import Device

_MAX_SHARED_FLOATS = 99 * 1024 // 4
_MAX_WORKSPACE_FLOATS = 1 << 25
_MAX_SPLIT_ROWS = 256  # the workspace need not hold more
_MAX_UNSPLIT_KEYS = 512  # up to so many, one launch is quicker than two
_SPLITS = (4, 16, MAX_SPLITS)
_BLOCKS_PER_MULTIPROCESSOR = 4  # which keep it busy
_TALL_TABLE_FLOATS = QUERY_TILE * (BLOCK_KEYS + LANES)
_SHORT_TABLE_FLOATS = NUM_GROUPS * (_MAX_UNSPLIT_KEYS + LANES)


class _Plan(NamedTuple):
    is_tall: bool  # whether the tiles have more queries than a block has lane groups
    num_splits: int


def workspace_floats(heads: Heads, max_rows: int, length: int, device: Device) -> int:
    """For the scores of a batch that is split. One whose scores do not fit is not split."""
    if length <= _MAX_UNSPLIT_KEYS:
        return 0
    return min(min(max_rows, _MAX_SPLIT_ROWS) * heads.num_heads * _split_floats(length), _MAX_WORKSPACE_FLOATS)


def _split_floats(num_keys: int) -> int:
    """A query's share of the workspace. Its tile's keys may begin late in a block, and a long block is read whole."""
    return MAX_SPLITS + num_keys + QUERY_TILE + BLOCK_KEYS + LONG_BLOCK_KEYS + LANES


def steps(operands: Attention, workspace: Array | None, device: Device) -> Iterator[Step]:
    queries, y, pages, layer, slots, tiles, length, scale, softcap, sinks, bias = operands
    group = pages.group
    num_heads, window = queries.width // group.head_dim, min(group.sliding_window or length, length)
    queries_per_kv, heads = num_heads // group.num_kv_heads, Heads(num_heads, group.num_kv_heads, group.head_dim)
    can_split = workspace is not None and window > _MAX_UNSPLIT_KEYS
    floats_per_head = workspace_floats(heads, queries.max_rows, length, device) // num_heads

    def count_tiles(size: BatchSize) -> int:
        """Tiles do not span sequences, so a batch of short and long spans has more than this."""
        return max(size.num_sequences, -(-queries.count.expected(size) * queries_per_kv // QUERY_TILE))

    def plan_for(size: BatchSize) -> _Plan:
        num_rows, num_keys = queries.count.expected(size), min(size.num_keys, window)
        is_tall = num_rows * queries_per_kv > NUM_GROUPS * max(size.num_sequences, 1)
        if not can_split or num_keys <= _MAX_UNSPLIT_KEYS or num_rows * _split_floats(num_keys) > floats_per_head:
            return _Plan(is_tall, 1)
        num_blocks = count_tiles(size) * group.num_kv_heads
        if is_tall and num_blocks >= device.num_multiprocessors:  # its register tiles outweigh reading the keys twice
            return _Plan(is_tall, 1)
        wanted = min(_BLOCKS_PER_MULTIPROCESSOR * device.num_multiprocessors // num_blocks, num_keys // BLOCK_KEYS)
        return _Plan(is_tall, next((each for each in _SPLITS if each >= wanted), MAX_SPLITS))

    def suits(plan: _Plan, size: BatchSize) -> bool:
        return plan_for(size) == plan

    if sinks is None:
        sinks = np.full(num_heads, -np.inf, np.float32)
    layout = (*pages.layer(layer), group.value_dim, bool(group.latent_dim), queries_per_kv, window)
    scores = (workspace if can_split else 0, floats_per_head, queries.count.cell)
    common = (y, tiles.starts, *slots, *layout, float(scale), float(softcap or 0), sinks, *scores)
    count = Count.at(tiles.count, lambda size: count_tiles(size) + max(size.num_sequences - 1, 0))
    record = record_floats(group.head_dim, group.value_dim)

    def steps_of(plan: _Plan) -> Iterator[Step]:
        height, table_floats = _shared_layout(record, plan)
        options: dict[str, Any] = {"count": count, "suits": functools.partial(suits, plan)}
        num_pieces = QUERY_TILE // height if plan.is_tall else 1
        own = (*(bias or (0, 0, 0)), height, record, table_floats)
        yield Step(
            attend_tiles,
            (queries, *common, plan.num_splits, num_pieces, *own),
            num_parts=group.num_kv_heads * plan.num_splits * num_pieces,
            scratch_floats=STAGE_FLOATS + table_floats + height * record,
            **options,
        )
        if plan.num_splits > 1:
            num_pieces = QUERY_TILE // NUM_GROUPS if plan.is_tall else 1
            yield Step(
                attention_outputs.attention_outputs,
                (*common, plan.num_splits, num_pieces),
                num_parts=group.num_kv_heads * -(-group.value_dim // LANES) * num_pieces,
                scratch_floats=attention_outputs.SHARED_FLOATS,
                **options,
            )

    for is_tall in (False, True):
        for num_splits in (1, *_SPLITS) if can_split else (1,):
            yield from steps_of(_Plan(is_tall, num_splits))


def _shared_layout(record: int, plan: _Plan) -> tuple[int, int]:
    """The queries of a piece, and the floats of their table of scores."""
    height = QUERY_TILE if plan.is_tall else NUM_GROUPS
    table_floats = _TALL_TABLE_FLOATS if plan.is_tall or plan.num_splits > 1 else _SHORT_TABLE_FLOATS
    while height and STAGE_FLOATS + table_floats + height * record > _MAX_SHARED_FLOATS:
        height //= 2
    if not height:
        raise ModelError(
            'the attention heads of this model are too wide for the shared memory of a GPU. Use device="cpu"'
        )
    return height, table_floats
