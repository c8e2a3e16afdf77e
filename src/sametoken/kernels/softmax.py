"""From one query's scores to its weights, in place. `attention` gives the order of the sums."""

import math
from typing import Any, TypeAlias

from .constants import PAGE_SIZE
from .cpu.query_tiles import cell_of
from .functions import exp, maximum, tanh
from .language.pointers import Floats
from .language.primitive import inline
from .language.vectors import LANES, lane, lane_max, lane_numbers, lane_sum, load, select, splat, store

Bias: TypeAlias = Any
"""The middle of a head's `RelativeBias` table, its reach or 0, and the query's own index."""


@inline
def add_bias(scores: Floats, height: int, low: int, high: int, bias: Bias) -> None:
    middle, reach, own_index = bias
    if reach:
        for key in range(low - low % LANES, high, LANES):
            cell, offset = cell_of(scores, height, key), min(max(key - own_index, -reach - PAGE_SIZE), reach)
            store(cell, load(cell) + load(middle + offset))


@inline
def exponentiate(scores: Floats, height: int, low: int, high: int, scale: float, softcap: float, sink: float) -> float:
    """Turn one query's scores into weights and return their sum. The scale is positive.

    A `softcap` of 0 is none. So is a `sink` of minus infinity, which changes no bit.
    """
    if softcap:
        for key in range(low - low % LANES, high, LANES):
            store(cell_of(scores, height, key), tanh(load(cell_of(scores, height, key)) * (scale / softcap)))
        scale = softcap
    for key in (low - low % LANES, (high - 1) // LANES * LANES):
        keys, cell = lane_numbers() + key, cell_of(scores, height, key)
        store(cell, select((keys >= low) & (keys < high), load(cell), -math.inf))
    largest, sums = splat(-math.inf), splat(0.0)
    for key in range(low - low % LANES, high, LANES):
        largest = maximum(load(cell_of(scores, height, key)), largest)
    peak = maximum(splat(sink), splat(lane_max(largest)) * scale)
    for key in range(low - low % LANES, high, LANES):
        weights = exp(load(cell_of(scores, height, key)) * scale - peak)
        store(cell_of(scores, height, key), weights)
        sums += weights
    return lane(exp(sink - peak) + lane_sum(sums), 0)
