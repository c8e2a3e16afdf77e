"""Sums and maxima of a row. Element i goes to lane i mod 16, ascending, and the lanes fold in a fixed tree."""

import math

from .functions import exp, maximum
from .language.across_lanes import lane_max, lane_sum
from .language.loops import vectors_in_bursts
from .language.partial import load_where
from .language.pointers import Floats
from .language.primitive import inline
from .language.vectors import Vec, lane_numbers, splat

_BURST = 16


@inline
def load_or(row: Floats, first: int, width: int, padding: float) -> Vec:
    """16 elements from `first` on, with `padding` in place of those past the row's width."""
    return load_where(row + first, lane_numbers() < width - first, padding)


@inline
def row_sum(row: Floats, width: int) -> float:
    sums = splat(0.0)
    for first in vectors_in_bursts(_BURST, width):
        sums += load_or(row, first, width, 0.0)
    return lane_sum(sums)


@inline
def row_max(row: Floats, width: int) -> float:
    """NaNs are passed over."""
    largest = splat(-math.inf)
    for first in vectors_in_bursts(_BURST, width):
        largest = maximum(load_or(row, first, width, -math.inf), largest)
    return lane_max(largest)


@inline
def row_exp_sum(row: Floats, width: int, largest: float) -> float:
    sums = splat(0.0)
    for first in vectors_in_bursts(_BURST, width):
        sums += exp(load_or(row, first, width, -math.inf) - largest)
    return lane_sum(sums)
