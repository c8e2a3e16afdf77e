"""Rounds the inputs of an integer product to bytes, in groups of 32 that share a scale.

A scale belongs to one row, so no row can affect another. With a file's own blocks, it is the group's largest magnitude
over 127.

With weights that sametoken quantises, each group is first *mixed*: multiplied by fixed signs and a Hadamard matrix.
Doing so to both operands leaves their dot product as it was, and spreads an outlier over the group, where it no longer
makes the steps coarse for the rest.

Those scales are chosen so that a dot product can be summed in 16 bits, which about doubles AVX2's speed. A *strand* is
the 8 inputs of one half of a group that have the same `k // 2 % 2`. The norms of a strand's weights and of its inputs
are limited, and with them their dot product. Two adjacent inputs never add up to more than 128.
"""

from .functions import ROUNDER, maximum
from .language.across_lanes import lane, lane_max, lane_sum, swap_lanes
from .language.primitive import inline
from .language.vectors import Vec, bits_of, fma, from_bits, lane_numbers, select, splat, square_root

INPUT_NORM, WEIGHT_NORM = 160.0, 201.0  # rounding adds at most the root of 2 to each; the product stays below 2**15


@inline
def rounded(x: Vec) -> Vec:
    return x + ROUNDER - ROUNDER


@inline
def integers(whole: Vec) -> Vec:
    return bits_of(whole + ROUNDER) - bits_of(splat(ROUNDER))


@inline
def magnitude(x: Vec) -> Vec:
    return from_bits(bits_of(x) & 0x7FFFFFFF)


@inline
def round_group(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """A group of inputs as whole numbers, and their scale.

    A group that is too small to invert is zero. One that is not finite has a scale of NaN.
    """
    peak = splat(lane_max(maximum(magnitude(low), magnitude(high))))
    inverse = select(peak > 1e-36, 127.0 / peak, 0.0)
    low, high = rounded(low * inverse), rounded(high * inverse)
    total = lane_sum(low + high)  # exact, and NaN if an input is not finite
    return low, high, peak * (1 / 127) + splat(total) * 0.0


@inline
def negated_sum(codes: Vec, scale: Vec) -> Vec:
    return scale * -lane_sum(codes)


@inline
def signed(x: Vec, k: Vec) -> Vec:
    """Times input k's sign. These signs keep a group's mean from becoming an outlier."""
    pairs = k & (k >> 1)
    return from_bits(bits_of(x) ^ ((pairs ^ (pairs >> 2)) << 31))


@inline
def _butterfly(x: Vec, swapped: Vec, distance: int) -> Vec:
    return fma(x, select((lane_numbers() & distance) == 0, splat(1.0), -1.0), swapped)


@inline
def hadamard(x: Vec) -> Vec:
    x = _butterfly(x, swap_lanes(x, 1), 1)
    x = _butterfly(x, swap_lanes(x, 2), 2)
    x = _butterfly(x, swap_lanes(x, 4), 4)
    return _butterfly(x, swap_lanes(x, 8), 8)


@inline
def strand_sums(x: Vec) -> Vec:
    x = x + swap_lanes(x, 8)
    x = x + swap_lanes(x, 4)
    return x + swap_lanes(x, 1)


@inline
def _least_squared_scale(x: Vec) -> Vec:
    largest = maximum(magnitude(x), magnitude(x + swap_lanes(x, 1))) * (1 / 127)
    return maximum(largest * largest, strand_sums(x * x) * INPUT_NORM**-2)


@inline
def mix_and_round_group(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """A group of inputs as whole numbers, and their scale.

    A group whose squares would underflow is zero. One whose squares overflow is NaN.
    """
    low, high = hadamard(signed(low, lane_numbers())), hadamard(signed(high, lane_numbers()))
    low, high = low + high, low - high
    squared = splat(lane_max(maximum(maximum(_least_squared_scale(low), _least_squared_scale(high)), splat(0.0))))
    scale = square_root(squared)
    inverse = select(squared > 1e-36, 1.0 / scale, 0.0)
    poisoned = splat(lane(fma(low, 0.0, scale), 0))  # a NaN has reached every lane, and is carried along
    return rounded(low * inverse), rounded(high * inverse), poisoned
