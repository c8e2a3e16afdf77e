"""Sums and maxima of a row. Element i goes to lane i mod 16, ascending, and the lanes fold in a fixed tree."""

import math

from .functions import exp, maximum
from .language.pointers import Floats
from .language.primitive import inline
from .language.vectors import LANES, Vec, lane_max, lane_numbers, lane_sum, load, select, splat


@inline
def load_or(row: Floats, first: int, width: int, padding: float) -> Vec:
    """16 elements from `first` on, with `padding` in place of those past the row's width."""
    return select(lane_numbers() < width - first, load(row + first), padding)


@inline
def row_sum(row: Floats, width: int) -> float:
    sums = splat(0.0)
    for first in range(0, width, LANES):
        sums += load_or(row, first, width, 0.0)
    return lane_sum(sums)


@inline
def row_max(row: Floats, width: int) -> float:
    """NaNs are passed over."""
    largest = splat(-math.inf)
    for first in range(0, width, LANES):
        largest = maximum(load_or(row, first, width, -math.inf), largest)
    return lane_max(largest)


@inline
def row_exp_sum(row: Floats, width: int, largest: float) -> float:
    sums = splat(0.0)
    for first in range(0, width, LANES):
        sums += exp(load_or(row, first, width, -math.inf) - largest)
    return lane_sum(sums)
