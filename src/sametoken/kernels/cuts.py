"""Top-k and top-p. A cut gathers the few scores that may stay, skipping whole blocks, and searches among those.

It returns a *floor*, below which every score is cut. Of equal scores at the floor, the lowest ids stay.
"""

import math

import numpy as np

from .cut_search import FIRST_GAP, find_cut
from .functions import exp, maximum
from .language.across_lanes import any_lane, lane, lane_max, lane_sum
from .language.loops import unrolled, unrolled_by
from .language.pointers import Floats
from .language.primitive import inline, subroutine
from .language.sharing import lane_share
from .language.vectors import LANES, Vec, lane_numbers, load, select, splat, store_private, to_floats
from .reductions import load_or

BLOCK = 8 * LANES
"""A row of scores is padded with -inf to whole blocks. A block's *peak* is at least its highest score."""

_LOWEST_FINITE = float(np.finfo(np.float32).min)
_LAST_GAP = 128.0  # no score that far below the best has any mass


@subroutine
def _find_count(scores: Floats, spare: Floats, width: int, count: int) -> tuple[float, float]:
    for first in range(0, width, LANES):
        store_private(spare + first, splat(1.0))
    return find_cut(scores, spare, width, np.float64(count))


@subroutine
def _gather(scores: Floats, peaks: Floats, width: int, threshold: float, target: Floats) -> int:
    """Copies the finite scores from `threshold` on, each in its lane and order. Returns the width of the copy."""
    end, kept, threshold = 0, splat(-math.inf), max(threshold, _LOWEST_FINITE)
    start = next_block(peaks, 0, width, threshold)
    while start < width:
        # On a GPU this test fetches the whole block at once, which the votes below would do vector by vector.
        if lane_share()[1] == 1 or any_lane(_block_maxima(scores + start) >= threshold):
            for first in range(start, start + BLOCK, LANES):
                values = load(scores + first)
                stays = values >= threshold
                if any_lane(stays):
                    if any_lane(stays & (kept > -math.inf)):
                        store_private(target + end, kept)
                        end, kept = end + LANES, splat(-math.inf)
                    kept = select(stays, values, kept)
        start = next_block(peaks, start + BLOCK, width, threshold)
    store_private(target + end, kept)
    return end + LANES


@subroutine
def _break_ties(
    scores: Floats, peaks: Floats, width: int, cut: float, mass: float, above: float, wanted: float
) -> None:
    """Of the scores at the cut, each of which has `mass`, sets those that are not needed to -inf."""
    kept = np.float64(above)
    start = next_block(peaks, 0, width, cut) if cut > -math.inf else width
    while start < width:
        ties = splat(0)
        for offset in unrolled(range(0, BLOCK, LANES)):
            ties = select(load(scores + (start + offset)) == cut, 1, ties)
        for first in range(start, start + BLOCK if any_lane(ties > 0) else start, LANES):
            if any_lane(load(scores + first) == cut):
                for token in range(first, first + LANES):
                    if scores[token] == cut:
                        scores[token] = cut if kept < wanted else -math.inf
                        kept += mass
        start = next_block(peaks, start + BLOCK, width, cut)


@inline
def _block_maxima(block: Floats) -> Vec:
    largest = splat(-math.inf)
    for offset in unrolled(range(0, BLOCK, LANES)):
        largest = maximum(load(block + offset), largest)
    return largest


@subroutine
def find_peaks(scores: Floats, peaks: Floats, start: int, stop: int) -> None:
    """For a part of a row that starts a block. It pads the row's last block."""
    for first in range(stop + -stop % LANES, stop + -stop % BLOCK, LANES):
        store_private(scores + first, splat(-math.inf))
    for first in range(start, stop, BLOCK):
        peaks[first // BLOCK] = lane_max(_block_maxima(scores + first))


@inline
def next_block(peaks: Floats, start: int, width: int, threshold: float) -> int:
    """The first column of the first block from `start` on whose peak reaches the threshold, or one past the row."""
    while start < width and not peaks[start // BLOCK] >= threshold:
        reaching = load_or(peaks, start // BLOCK, (width + BLOCK - 1) // BLOCK, -math.inf) >= threshold
        start += BLOCK * (LANES - int(lane_max(select(reaching, to_floats(LANES - lane_numbers()), 0.0))))
    return start


@subroutine
def total_mass(masses: Floats, width: int) -> float:
    """`row_sum` of a row that is padded with zeros. The order is fixed, so a GPU can only overlap the loads."""
    sums = splat(0.0)
    for first in unrolled_by(32, range(0, width, LANES)):
        sums += load(masses + first)
    return lane_sum(sums)


@subroutine
def keep_top(scores: Floats, peaks: Floats, room: Floats, spare: Floats, width: int, count: int) -> float:
    """Returns the floor of the `count` highest scores. `room` and `spare` each hold a row."""
    num_blocks, bound = (width + BLOCK - 1) // BLOCK, -math.inf
    if count <= num_blocks:  # the peaks are scores, so the cut among them is no higher than the row's
        for first in range(0, num_blocks, LANES):
            store_private(room + first, load_or(peaks, first, num_blocks, -math.inf))
        bound = _find_count(room, spare, num_blocks, count)[0]
    cut, above = _find_count(room, spare, _gather(scores, peaks, width, bound, room), count)
    _break_ties(scores, peaks, width, cut, 1.0, above, np.float64(count))
    return cut


@inline
def _gather_masses(
    scores: Floats, peaks: Floats, room: Floats, masses: Floats, width: int, threshold: float
) -> tuple[int, float]:
    num_kept, sums = _gather(scores, peaks, width, threshold, room), splat(0.0)
    for first in range(0, num_kept, LANES):
        own = exp(load(room + first))
        store_private(masses + first, own)
        sums += own
    return num_kept, lane_sum(sums)


@subroutine
def keep_mass(
    scores: Floats, peaks: Floats, room: Floats, masses: Floats, width: int, share: float, floor: float, has_floor: bool
) -> float:
    """Returns the floor of the fewest highest scores that have `share` of the mass. The highest score must be 0.

    The scores below the `floor` of `keep_top` have no mass. Without one, `masses` must hold those of the whole row.
    """
    if has_floor:
        num_kept, mass = _gather_masses(scores, peaks, room, masses, width, floor)
        wanted = share * mass
    else:
        wanted, num_kept, mass, gap = share * total_mass(masses, width), 0, -1.0, FIRST_GAP
        while not mass >= wanted and gap <= _LAST_GAP:
            num_kept, mass = _gather_masses(scores, peaks, room, masses, width, -gap)
            gap *= 2
    cut, above = find_cut(room, masses, num_kept, wanted)
    _break_ties(scores, peaks, width, cut, lane(exp(splat(cut)), 0), above, wanted)
    return max(cut, floor)
