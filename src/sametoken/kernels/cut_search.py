"""Finds the score at which top-k or top-p cuts a row, without a sort.

Order: a sum of masses is taken as in `reductions`.

Such a sum never falls when a term is added, so any search that brackets the cut finds the same one. A score known
to be below the cut adds a zero to every later sum, so it can be left out, if the others keep their lanes and order.
"""

import math

from .functions import maximum
from .language.across_lanes import any_lane, lane, lane_max, lane_sum
from .language.loops import unrolled_by
from .language.pointers import Floats
from .language.primitive import inline, subroutine
from .language.vectors import LANES, bits_of, from_bits, load, select, splat, store_private
from .reductions import row_max

_INFINITE_RANK = 0x7F800000
FIRST_GAP = 8.0  # the cut is first looked for this far below the best score, then twice as far again
_NUM_GUESSES = 24  # and then the ranks are bisected, which is slow but sure


@inline
def _float_of_rank(rank: int) -> float:
    """The float32 values in ascending order, from -inf at -_INFINITE_RANK to inf at _INFINITE_RANK."""
    return lane(from_bits(splat(rank if rank >= 0 else 0x80000000 - rank)), 0)


@inline
def _rank_of(value: float) -> int:
    bits = lane(bits_of(splat(value)), 0)
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@inline
def _survey(scores: Floats, masses: Floats, width: int, threshold: float) -> tuple[float, float, float, float]:
    """The mass, the number and the lowest of the scores from `threshold` on, and the highest of the others."""
    sums, counts, lowest, highest = splat(0.0), splat(0.0), splat(math.inf), splat(-math.inf)
    for first in unrolled_by(8, range(0, width, LANES)):
        values = load(scores + first)
        stays = values >= threshold
        sums += select(stays, load(masses + first), 0.0)
        counts += select(stays, splat(1.0), 0.0)
        staying = select(stays, values, math.inf)
        lowest = select(staying < lowest, staying, lowest)
        highest = maximum(select(stays, -math.inf, values), highest)
    return lane_sum(sums), lane_sum(counts), -lane_max(0.0 - lowest), lane_max(highest)


@inline
def _sift(scores: Floats, masses: Floats, width: int, threshold: float) -> int:
    """Keep the scores from `threshold` on, each in its lane. Returns the new width.

    A vector joins the last one kept if they use different lanes.
    """
    end, kept, kept_masses = 0, splat(-math.inf), splat(0.0)
    for first in range(0, width, LANES):
        values, own = load(scores + first), load(masses + first)
        stays = values >= threshold
        if any_lane(stays):
            if any_lane(stays & (kept > -math.inf)):
                store_private(scores + end, kept)
                store_private(masses + end, kept_masses)
                end, kept = end + LANES, splat(-math.inf)
            kept, kept_masses = select(stays, values, kept), select(stays, own, kept_masses)
    store_private(scores + end, kept)
    store_private(masses + end, kept_masses)
    return end + LANES


@inline
def _guess(low: float, high: float, excess: float, lack: float, wanted: float, num_tries: int) -> float:
    """The mass has an `excess` at `low` and a `lack` at `high`. A poor guess costs time and changes no result."""
    if low == -math.inf:
        return high - FIRST_GAP * (1 << num_tries)
    share = 0.5 if excess > 3 * wanted else excess / (excess + lack)  # far from the cut, mass is not at all linear
    return low + share * (high - low)


@subroutine
def find_cut(scores: Floats, masses: Floats, width: int, wanted: float) -> tuple[float, float]:
    """The highest threshold whose mass reaches `wanted`, and the mass above it. It overwrites both rows."""
    low, high, above = -_INFINITE_RANK, _rank_of(row_max(scores, width)) + 1, 0.0
    excess, lack, num_tries, was_enough = 0.0, wanted, 0, False
    while high - low > 1:
        middle = (low + high) >> 1
        if num_tries < _NUM_GUESSES:
            guess = _guess(_float_of_rank(low), _float_of_rank(high), excess, lack, wanted, num_tries)
            middle = min(max(_rank_of(guess), low + 1), high - 1)
        mass, count, lowest, next_lower = _survey(scores, masses, width, _float_of_rank(middle))
        # Each end moves on to the nearest score. An end that stays twice pulls harder, as in the Illinois method.
        if mass >= wanted:
            low, excess, lack = _rank_of(lowest), mass - wanted, lack / 2 if was_enough else lack
            if count * LANES < width:
                width = _sift(scores, masses, width, lowest)
        else:
            high, above = _rank_of(next_lower) + 1, mass
            lack, excess = wanted - mass, excess if was_enough else excess / 2
        num_tries, was_enough = num_tries + 1, mass >= wanted
    return _float_of_rank(low), above
