"""Rounds the inputs of a product with GGUF weights to bytes, in groups of 32 that share a scale.

A group's scale is its largest magnitude over 127. It belongs to one row, so no row can affect another.

Inputs are staged as [group][row][INPUT_WORDS]: 32 signed bytes, their scale, and for each run a first term that cancels
the weights' offset. For weights with minima, the last words are instead each run's negated sum of the rounded inputs.
"""

from .constants import GROUP, STAGED_PART
from .functions import maximum
from .language.compiler import Kernel
from .language.integers import DOT_BIAS, HAS_SHORT_SUMS, WIDE_DOT_BIAS
from .language.pointers import Floats, Ints
from .language.primitive import inline
from .language.vectors import LANES, Vec, lane, lane_max, lane_sum, load, select, splat, store_bytes
from .layouts import Layout
from .quantize import INPUT_OFFSETS, INPUT_SCALE, INPUT_WORDS, first_term, integers, magnitude, rounded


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


def negated_sums_of(layout: Layout) -> int:
    """Where the first run's lies among a group's staged words."""
    return INPUT_WORDS - layout.num_runs


@Kernel
def stage_gguf(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    rows: Ints,
    x: Floats,
    stride: int,
    width: int,
    staged: Floats,
    group_stride: int,
    factor: int,
    is_short: int,
    num_runs: int,
    has_minima: int,
) -> None:
    for row in range(start, stop):
        source = x + rows[row] * stride
        for first in range(part * STAGED_PART, min((part + 1) * STAGED_PART, width), GROUP):
            low, high, scale = round_group(load(source + first), load(source + (first + LANES)))
            target = staged + (first // GROUP * group_stride + row * INPUT_WORDS)
            target[INPUT_SCALE] = lane(scale, 0)
            store_bytes(target, integers(low))
            store_bytes(target + LANES // 4, integers(high))
            if num_runs == 2 and has_minima:
                target[INPUT_OFFSETS] = lane(negated_sum(low, scale), 0)
                target[INPUT_OFFSETS + 1] = lane(negated_sum(high, scale), 0)
            elif num_runs == 2:
                target[INPUT_OFFSETS] = first_term(low, factor, is_short)
                target[INPUT_OFFSETS + 1] = first_term(high, factor, is_short)
            else:
                target[INPUT_OFFSETS] = first_term(low + high, factor, is_short)
                target[INPUT_OFFSETS + 1] = lane(negated_sum(low + high, scale), 0)


def dot_bias(short_steps: int) -> int:
    """What the instruction for a layout with these `short_steps` takes off each code."""
    return DOT_BIAS if short_steps else WIDE_DOT_BIAS


def staging_arguments(layout: Layout) -> tuple[int, bool, int, bool]:
    """The last four arguments of `stage_gguf`."""
    is_short = HAS_SHORT_SUMS and bool(layout.short_steps)
    return dot_bias(layout.short_steps) - layout.offset, is_short, layout.num_runs, bool(layout.minimum)
