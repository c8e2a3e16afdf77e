"""Lays out the inputs of an integer product, once `rounding` has made them bytes.

Inputs are staged as [group][row][INPUT_WORDS]: 32 signed bytes, their scale, and for each run a first term that cancels
the weights' offset. For weights with minima, the last words are instead each run's negated sum of the rounded inputs.
"""

from ..constants import GROUP, STAGED_PART
from ..language.across_lanes import lane, swap_lanes
from ..language.compiler import Kernel
from ..language.cpu.integers import DOT_BIAS, HAS_SHORT_SUMS, WIDE_DOT_BIAS
from ..language.pointers import Floats, Ints
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, from_bits, load, store_bytes
from ..layouts import Layout
from ..reductions import load_or
from ..rounding import integers, mix_and_round_group, negated_sum, round_group, strand_sums

INPUT_SCALE, INPUT_OFFSETS, INPUT_WORDS = 8, 9, 11


@inline
def first_term(codes: Vec, factor: int, is_short: int) -> float:
    """The bits that a chain over these activations starts from: their sum times the factor, or each strand's."""
    terms = integers(strand_sums(codes) * factor)
    others = swap_lanes(terms, 2)
    return lane(from_bits((terms & 0xFFFF) | (others << 16) if is_short else terms + others), 0)


@Kernel
def stage_quantized(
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
    bits: int,
) -> None:
    """`bits` is the weights'."""
    factor = DOT_BIAS - (1 << bits - 1)
    for row in range(start, stop):
        source = x + rows[row] * stride
        for first in range(part * STAGED_PART, min((part + 1) * STAGED_PART, width), GROUP):
            low, high = load_or(source, first, width, 0.0), load_or(source, first + LANES, width, 0.0)
            low, high, scale = mix_and_round_group(low, high)
            target = staged + (first // GROUP * group_stride + row * INPUT_WORDS)
            target[INPUT_SCALE] = lane(scale, 0)
            store_bytes(target, integers(low))
            store_bytes(target + LANES // 4, integers(high))
            if HAS_SHORT_SUMS and bits == 8:
                target[INPUT_OFFSETS] = first_term(low, factor, HAS_SHORT_SUMS)
                target[INPUT_OFFSETS + 1] = first_term(high, factor, HAS_SHORT_SUMS)
            else:
                target[INPUT_OFFSETS] = first_term(low + high, factor, HAS_SHORT_SUMS)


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
