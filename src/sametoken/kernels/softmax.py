"""The arithmetic from a query's scores to its weights, 16 keys at a time. Each device has its own loops over it.

Order: a score is biased, capped and then scaled. The sum puts key i in lane i mod 16, and takes a sink last.
"""

import math
from typing import Any, TypeAlias

from .constants import PAGE_SIZE
from .functions import exp, maximum, tanh
from .language.across_lanes import lane, lane_max, lane_sum
from .language.pointers import Floats
from .language.primitive import inline
from .language.vectors import Vec, lane_numbers, load, select, splat

Bias: TypeAlias = Any
"""The middle of a head's `RelativeBias` table, its reach or 0, and the query's own index."""


@inline
def bias_of(table: Floats, head: int, reach: int, own_index: int) -> Bias:
    return table + (2 * head + 1) * (reach + PAGE_SIZE), reach, own_index


@inline
def biased(scores: Vec, key: int, bias: Bias) -> Vec:
    middle, reach, own_index = bias
    return scores + load(middle + min(max(key - own_index, -reach - PAGE_SIZE), reach))


@inline
def capped(scores: Vec, scale: float, softcap: float) -> Vec:
    """The scale of the result is `softcap`."""
    return tanh(scores * (scale / softcap))


@inline
def is_seen(key: int, low: int, high: int) -> Vec:
    """Which of the 16 keys from `key` on lie between `low` and `high`."""
    keys = lane_numbers() + key
    return (keys >= low) & (keys < high)


@inline
def masked(scores: Vec, key: int, low: int, high: int) -> Vec:
    """A key that the query does not see gets a weight of zero, whatever its slot holds."""
    return select(is_seen(key, low, high), scores, -math.inf)


@inline
def peak_of(largest: Vec, scale: float, sink: float) -> Vec:
    """The scale is positive. A sink of minus infinity is none, and changes no bit."""
    return maximum(splat(sink), splat(lane_max(largest)) * scale)


@inline
def weights_of(scores: Vec, scale: float, peak: Vec) -> Vec:
    return exp(scores * scale - peak)


@inline
def total_of(sums: Vec, sink: float, peak: Vec) -> float:
    return lane(exp(sink - peak) + lane_sum(sums), 0)
