"""What changes a row's scores before its temperature: a mask, the rule of the tail, the bias and the penalties."""

import math

from .functions import exp, maximum
from .language.across_lanes import lane_max, lane_sum
from .language.loops import unrolled_by
from .language.pointers import Floats
from .language.primitive import inline, subroutine
from .language.sharing import lane_share, shared_range, store_scalar, sync_lanes
from .language.vectors import LANES, Vec, lane_numbers, select, splat, store_private
from .reductions import load_or
from .sampling_tasks import Task, doubles_at, ints_at

TAIL_MARGIN = 4e-3
"""More than the error of `tail_weight` near 1, for a tail of a million tokens."""


@inline
def _allowed(task: Task, lists: int, row: Floats, first: int, stop: int) -> Vec:
    """16 columns of a row, with -inf for those that the mask forbids and those from `stop` on."""
    bits = ints_at(lists + task.mask)[first >> 5] >> (first & LANES) if task.mask else -1
    return select((splat(bits) >> lane_numbers()) & 1 > 0, load_or(row, first, stop, -math.inf), -math.inf)


@subroutine
def copy_allowed(task: Task, lists: int, row: Floats, scores: Floats, start: int, stop: int, lowest_id: int) -> float:
    """Returns the largest score. Tokens below `lowest_id` are forbidden too."""
    largest = splat(-math.inf)
    for first in range(start, stop, LANES):
        values = select(lane_numbers() < lowest_id - first, -math.inf, _allowed(task, lists, row, first, stop))
        store_private(scores + first, values)
        largest = maximum(values, largest)
    return lane_max(largest)


@inline
def best_allowed(task: Task, lists: int, row: Floats, start: int, stop: int) -> float:
    largest = splat(-math.inf)
    for first in unrolled_by(8, range(start, stop, LANES)):
        largest = maximum(_allowed(task, lists, row, first, stop), largest)
    return lane_max(largest)


@subroutine
def tail_weight(task: Task, lists: int, row: Floats, width: int, rival: float) -> float:
    """About how many times as likely the tail's tokens are together as a token whose logit is `rival`."""
    sums = splat(0.0)
    for first in unrolled_by(8, range(task.tail // LANES * LANES, width, LANES)):
        masses = exp(_allowed(task, lists, row, first, width) - rival)
        sums += select(lane_numbers() < task.tail - first, 0.0, masses)
    return lane_sum(sums)


@inline
def _penalized(task: Task, score: float, count: float) -> float:
    repeated = score / task.repetition if score > 0 else score * task.repetition
    penalized: float = repeated - task.frequency * count - task.presence * min(count, 1)
    return penalized


@subroutine
def penalize(task: Task, lists: int, scores: Floats, counts: Floats, start: int, stop: int) -> None:
    """Adds the bias, and then applies each token's penalties once, after which its count is -1.

    A token may lie past a draft model's vocabulary. A GPU's lanes share the tokens that are known to be distinct.
    """
    tokens, values = ints_at(lists + task.tokens), doubles_at(lists + task.values)
    history = tokens + (task.num_counted + task.num_biases)
    sync_lanes()
    for index in shared_range(lane_share(), task.num_counted, task.num_counted + task.num_biases, 1):
        if start <= tokens[index] < stop:
            store_scalar(scores + tokens[index], scores[tokens[index]] + values[index])
    for index in range(task.num_uncounted):
        if start <= history[index] < stop:
            counts[history[index]] = 0
    sync_lanes()
    for index in shared_range(lane_share(), 0, task.num_counted, 1):
        if start <= tokens[index] < stop:
            store_scalar(counts + tokens[index], values[index])
    sync_lanes()
    for index in range(max(task.num_uncounted - task.output_index, 0), task.num_uncounted):
        if start <= history[index] < stop:
            counts[history[index]] += 1
    for index in shared_range(lane_share(), 0, task.num_counted, 1):
        token = tokens[index]
        if start <= token < stop:
            store_scalar(scores + token, _penalized(task, scores[token], counts[token]))
            store_scalar(counts + token, -1.0)
    sync_lanes()
    for index in range(task.num_uncounted):
        token = history[index]
        if start <= token < stop and counts[token] >= 0:
            scores[token], counts[token] = _penalized(task, scores[token], counts[token]), -1
