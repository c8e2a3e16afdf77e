"""Chooses each row's experts, and weighs them.

Order: a row is routed by itself. It takes the highest scores, of groups and then of experts, and of equal ones the
lowest id. Its weights are summed as in `reductions`, by expert id.
"""

import math

import numpy as np

from .functions import exp, maximum, sigmoid
from .language.across_lanes import lane, lane_max, lane_sum
from .language.compiler import Kernel
from .language.cuda.blocks import float_registers
from .language.loops import burst, burst_size, vectors_in_bursts
from .language.partial import store_first, store_run
from .language.pointers import Floats, as_ints
from .language.primitive import inline
from .language.sharing import lane_share, shared_range, store_scalar, sync_lanes
from .language.vectors import LANES, Vec, lane_numbers, select, splat, store_private, to_floats
from .reductions import load_or, row_max, row_sum

_BURST = 8


@inline
def _take_best(ranks: Floats, count: int) -> int:
    """Mark the first of the highest ranks that are left with a NaN, and return its index."""
    bests, firsts = splat(-math.inf), splat(0)
    for first in vectors_in_bursts(_BURST, count):
        values = load_or(ranks, first, count, -math.inf)
        bests, firsts = maximum(values, bests), select(values > bests, first, firsts)
    best, index = lane_max(bests), 0
    if count > LANES and best > -math.inf:
        index = int(-lane_max(select(bests == best, 0.0 - to_floats(firsts + lane_numbers()), -math.inf)))
    else:
        while ranks[index] != best:
            index += 1
    ranks[index] = math.nan
    return index


@inline
def _group_rank(members: Floats, size: int, scored_by: int) -> Vec:
    """The sum of its one or two highest ranks."""
    bests = seconds = splat(-math.inf)
    for first in range(0, size, LANES):
        values = load_or(members, first, size, -math.inf)
        bests, seconds = maximum(values, bests), maximum(select(values > bests, bests, values), seconds)
    best = splat(lane_max(bests))
    if scored_by == 1:
        return best
    is_best = bests == best
    num_best, second = lane_sum(select(is_best, splat(1.0), 0.0)), lane_max(select(is_best, seconds, bests))
    return maximum(best + (best if num_best > 1 else splat(second)), splat(-math.inf))


@inline
def _keep_best_groups(ranks: Floats, group_ranks: Floats, size: int, count: int, top_k: int, scored_by: int) -> None:
    """The experts of all other groups rank last."""
    for group in range(count):
        group_ranks[group] = lane(_group_rank(ranks + group * size, size, scored_by), 0)
    for _ in range(top_k):
        _take_best(group_ranks, count)
    for group in range(count):
        if not math.isnan(group_ranks[group]):
            for first in range(0, size, LANES):
                store_first(ranks + (group * size + first), splat(-math.inf), size - first)
    sync_lanes()


@inline
def _score(logits: Floats, scores: Floats, count: int, is_sigmoid: int) -> Vec:
    """Returns what the scores are still to be divided by."""
    largest = row_max(logits, count)  # on a GPU, it also brings the logits to the nearest cache
    for first in range(0, count, LANES):
        values = load_or(logits, first, count, -math.inf)
        store_private(scores + first, sigmoid(values) if is_sigmoid else exp(values - largest))
    return splat(1.0) if is_sigmoid else splat(row_sum(scores, count))


@inline
def _rank(source: Floats, is_divided: bool, divisor: Vec, bias: Floats, ranks: Floats, count: int) -> None:
    values, biases = float_registers(_BURST), float_registers(_BURST)
    for start in range(0, count, burst_size(_BURST) * LANES):
        for index in burst(_BURST):
            first = start + index * LANES
            values[index], biases[index] = load_or(source, first, count, 0.0), load_or(bias, first, count, 0.0)
        for index in burst(_BURST):
            first, rank = start + index * LANES, values[index] / divisor if is_divided else values[index]
            store_run(ranks + first, maximum(rank + biases[index], splat(-math.inf)), count - first)
    sync_lanes()


@inline
def _sum_of_taken(scores: Floats, ranks: Floats, count: int) -> float:
    sums = splat(0.0)
    for first in vectors_in_bursts(_BURST, count):
        own = load_or(ranks, first, count, 0.0)
        sums += select(own == own, 0.0, load_or(scores, first, count, 0.0))
    return lane_sum(sums)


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
    chosen = as_ints(group_ranks)
    for row in range(start, stop):
        logits, routes = x + row * x_stride, y + row * y_stride
        total = _score(logits, scores, num_experts, is_sigmoid)
        source, is_divided = logits if ranks_logits else scores, not ranks_logits and not is_sigmoid
        _rank(source, is_divided, total, choice_bias, ranks, num_experts)
        if top_groups < num_groups:
            _keep_best_groups(ranks, group_ranks, num_experts // num_groups, num_groups, top_groups, groups_scored_by)
        for choice in range(top_k):
            chosen[choice] = _take_best(ranks, num_experts)
        divisor = lane(splat(_sum_of_taken(scores, ranks, num_experts)) + eps if renormalize else total, 0)
        for choice in shared_range(lane_share(), 0, top_k, 1):
            expert, place = chosen[choice], 0
            weight = scores[expert] / divisor * np.float32(scale) * expert_scales[expert]
            for other in range(top_k):
                place += chosen[other] < expert
            store_scalar(routes + place, expert)
            store_scalar(routes + (top_k + place), weight)
        sync_lanes()
