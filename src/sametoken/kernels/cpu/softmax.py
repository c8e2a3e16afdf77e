"""From one query's scores to its weights, in place in a query tile."""

import math

from ..functions import maximum
from ..language.pointers import Floats
from ..language.primitive import inline
from ..language.vectors import LANES, load, splat, store
from ..softmax import Bias, biased, capped, masked, peak_of, total_of, weights_of
from .query_tiles import cell_of


@inline
def add_bias(scores: Floats, height: int, low: int, high: int, bias: Bias) -> None:
    if bias[1]:
        for key in range(low - low % LANES, high, LANES):
            cell = cell_of(scores, height, key)
            store(cell, biased(load(cell), key, bias))


@inline
def exponentiate(scores: Floats, height: int, low: int, high: int, scale: float, softcap: float, sink: float) -> float:
    """Turn one query's scores into weights and return their sum. A `softcap` of 0 is none."""
    if softcap:
        for key in range(low - low % LANES, high, LANES):
            store(cell_of(scores, height, key), capped(load(cell_of(scores, height, key)), scale, softcap))
        scale = softcap
    for key in (low - low % LANES, (high - 1) // LANES * LANES):
        cell = cell_of(scores, height, key)
        store(cell, masked(load(cell), key, low, high))
    largest, sums = splat(-math.inf), splat(0.0)
    for key in range(low - low % LANES, high, LANES):
        largest = maximum(load(cell_of(scores, height, key)), largest)
    peak = peak_of(largest, scale, sink)
    for key in range(low - low % LANES, high, LANES):
        weights = weights_of(load(cell_of(scores, height, key)), scale, peak)
        store(cell_of(scores, height, key), weights)
        sums += weights
    return total_of(sums, sink, peak)
