"""Routed experts.

Order: a row is routed by itself. It takes the highest scores, of groups and then of experts, and of equal ones the
lowest id. Its weights are summed as in `reductions`, by expert id. Its output is one chain of fused multiply-adds over
its experts, in ascending id. The products are the ordinary ones, whose rows do not depend on each other.
"""

import math

from .functions import clamp, exp, maximum, sigmoid
from .language.compiler import Kernel
from .language.pointers import Floats, Ints, Longs
from .language.primitive import inline
from .language.vectors import LANES, any_lane, fma, lane, load, select, splat, store
from .reductions import load_or, row_max, row_sum


@inline
def _take_best(ranks: Floats, count: int) -> int:
    """Mark the first of the highest ranks that are left with a NaN, and return its index."""
    best, index = row_max(ranks, count), 0
    while not any_lane(load(ranks + index) == best):
        index += LANES
    while ranks[index] != best:
        index += 1
    ranks[index] = math.nan
    return index


@inline
def _keep_best_groups(ranks: Floats, group_ranks: Floats, size: int, count: int, top_k: int, scored_by: int) -> None:
    """The experts of all other groups rank last."""
    for group in range(count):
        members = ranks + group * size
        best = row_max(members, size)
        total = splat(best)
        if scored_by == 2:
            taken = _take_best(members, size)
            total = total + row_max(members, size)
            members[taken] = best
        group_ranks[group] = lane(maximum(total, splat(-math.inf)), 0)
    for _ in range(top_k):
        _take_best(group_ranks, count)
    for group in range(count):
        if not math.isnan(group_ranks[group]):
            for expert in range(group * size, (group + 1) * size):
                ranks[expert] = -math.inf


@Kernel
def route(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    num_experts: int,
    choice_bias: Floats,
    expert_scales: Floats,
    top_k: int,
    is_sigmoid: int,
    ranks_logits: int,
    renormalize: int,
    eps: float,
    scale: float,
    num_groups: int,
    top_groups: int,
    groups_scored_by: int,
) -> None:
    """A NaN ranks last, so the ids are valid whatever the logits are."""
    scores, ranks, group_ranks = scratch, scratch + (num_experts + LANES), scratch + 2 * (num_experts + LANES)
    for row in range(start, stop):
        logits, ids = x + row * x_stride, y + row * y_stride
        largest = row_max(logits, num_experts)
        for first in range(0, num_experts, LANES):
            values = load_or(logits, first, num_experts, -math.inf)
            store(scores + first, sigmoid(values) if is_sigmoid else exp(values - largest))
        total = splat(1.0) if is_sigmoid else splat(row_sum(scores, num_experts))
        for first in range(0, num_experts, LANES):
            rank = load(logits + first) if ranks_logits else load(scores + first) / total
            store(ranks + first, maximum(rank + load(choice_bias + first), splat(-math.inf)))
        if top_groups < num_groups:
            _keep_best_groups(ranks, group_ranks, num_experts // num_groups, num_groups, top_groups, groups_scored_by)
        for _ in range(top_k):
            _take_best(ranks, num_experts)
        count = 0
        for expert in range(num_experts):
            if math.isnan(ranks[expert]):
                ids[count], count = expert, count + 1
            elif renormalize:
                scores[expert] = 0
        if renormalize:
            total = splat(row_sum(scores, num_experts)) + eps
        for choice in range(top_k):
            expert = int(ids[choice])
            ids[top_k + choice] = lane(scores[expert] / total * scale * expert_scales[expert], 0)


@Kernel
def sort_pairs(
    start: int,
    stop: int,
    part: int,
    cursors: Ints,
    routes: Floats,
    stride: int,
    num_rows: Longs,
    top_k: int,
    num_experts: int,
    pair_rows: Ints,
    pair_experts: Ints,
    places: Ints,
    blocks: Ints,
    block_pairs: int,
    counts: Longs,
    first_parts: int,
    second_parts: int,
) -> None:
    """One task. `places` gets the sorted place of each row's choices, and `blocks` each expert with a run of its pairs.

    `counts` gets the number of pairs, and that of each product's tasks.
    """
    for expert in range(num_experts):
        cursors[expert] = 0
    for row in range(num_rows[0]):
        for choice in range(top_k):
            cursors[int(routes[row * stride + choice])] += 1
    num_pairs = num_blocks = 0
    for expert in range(num_experts):
        count, cursors[expert] = cursors[expert], num_pairs
        num_runs = (count + block_pairs - 1) // max(block_pairs, 1)
        for run in range(num_runs):
            block, num_blocks = blocks + 3 * num_blocks, num_blocks + 1
            block[0] = expert
            block[1], block[2] = num_pairs + run * count // num_runs, num_pairs + (run + 1) * count // num_runs
        num_pairs += count
    for row in range(num_rows[0]):
        for choice in range(top_k):
            expert = int(routes[row * stride + choice])
            place = places[row * top_k + choice] = cursors[expert]
            pair_rows[place], pair_experts[place], cursors[expert] = row, expert, place + 1
    counts[0], counts[1], counts[2] = num_pairs, num_blocks * first_parts, num_blocks * second_parts


@Kernel
def add_expert_bias(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    y: Floats,
    stride: int,
    width: int,
    pair_experts: Ints,
    bias: Floats,
    bias_stride: int,
) -> None:
    for pair in range(start, stop):
        for k in range(0, width, LANES):
            cell = y + (pair * stride + k)
            store(cell, load(cell) + load(bias + (pair_experts[pair] * bias_stride + k)))


@Kernel
def clamped_swiglu(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    gates: Floats,
    gates_stride: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    alpha: float,
    limit: float,
) -> None:
    for pair in range(start, stop):
        for k in range(0, width, LANES):
            gate, up = load(gates + (pair * gates_stride + k)), load(x + (pair * x_stride + k))
            gate, up = select(gate > limit, limit, gate), clamp(up, splat(-limit), splat(limit))
            store(y + (pair * y_stride + k), gate * sigmoid(gate * alpha) * (up + 1.0))


@Kernel
def combine(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    routes: Floats,
    routes_stride: int,
    top_k: int,
    places: Ints,
    y: Floats,
    y_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        weights, own = routes + (row * routes_stride + top_k), places + row * top_k
        for k in range(0, width, LANES):
            total = splat(0.0)
            for choice in range(top_k):
                total = fma(load(x + (own[choice] * x_stride + k)), weights[choice], total)
            store(y + (row * y_stride + k), total)
