"""The steps of attention on the CPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...kernels.cpu import attention, latent_attention
from ...kernels.language.cpu.tiles import TILE_COLUMNS
from ..steps import Array, Count, Step
from ..target import Attention


def workspace_floats(num_kv_heads: int, length: int, num_threads: int) -> int:
    """For the scores of a pass that is split. With too few threads for that, there is none."""
    return num_kv_heads * _max_split_tiles(num_kv_heads, num_threads) * attention.score_floats(length)


def _max_split_tiles(num_kv_heads: int, num_threads: int) -> int:
    """Unsplit, so few would leave a quarter of the threads idle."""
    return 3 * num_threads // (4 * num_kv_heads)


def steps(operands: Attention, workspace: Array | None, num_threads: int) -> Iterator[Step]:
    queries, y, pages, layer, slots, tiles, length, scale, softcap, sinks, bias = operands
    group = pages.group
    queries_per_kv = queries.width // (group.num_kv_heads * group.head_dim)
    window = min(group.sliding_window or length, length)
    if sinks is None:
        sinks = np.full(queries.width // group.head_dim, -np.inf, np.float32)
    softmax = (float(scale), float(softcap or 0), sinks, *(bias or (sinks, 0, slots.indices)))
    score_latent = latent_attention.SCORE_KERNELS[pages.dtype].address() if group.latent_dim else 0
    layout = (*pages.layer(layer), group.value_dim, score_latent)
    arguments = (queries, y, tiles.starts, *slots, *layout, queries_per_kv, window, *softmax)
    scratch_floats = attention.scratch_floats(group.head_dim, length)
    scratch_floats += latent_attention.SCRATCH_FLOATS if group.latent_dim else 0

    def step(stage: int, count: Count, num_splits: int = 1, scores: tuple[Any, ...] = (0, 0, 0)) -> Step:
        num_parts = group.num_kv_heads * num_splits
        return Step(attention.attend, (*arguments, stage, num_splits, *scores), count, 1, num_parts, scratch_floats)

    num_tiles = Count.at(tiles.count)
    if workspace is None:
        yield step(attention.WHOLE, num_tiles)
        return
    max_tiles, tile_floats = _max_split_tiles(group.num_kv_heads, num_threads), attention.score_floats(length)
    counts, scores = np.zeros(2, np.int64), (workspace, max_tiles * tile_floats, tile_floats)
    whole, split = Count.at(counts), Count.at(counts[1:])
    num_splits = -(-num_threads // group.num_kv_heads)
    choice = (num_tiles.cell, tiles.starts, slots.indices, queries_per_kv, max_tiles, counts)
    yield Step(attention.choose_split, choice, Count(1))
    yield step(attention.WHOLE, whole)
    yield step(attention.SCORES, split, num_splits, scores)
    yield step(attention.OUTPUTS, split, min(num_splits, -(-group.value_dim // TILE_COLUMNS)), scores)
