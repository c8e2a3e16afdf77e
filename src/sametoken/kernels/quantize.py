"""Rounds weights and activations to small integers, in groups of 32 inputs that share a scale.

Each group is first multiplied by fixed signs and a Hadamard matrix. Doing so to both operands leaves their dot product
as it was, and spreads an outlier over the group, where it no longer makes the steps coarse for the rest.

Scales are chosen so that a dot product can be summed in 16 bits, which about doubles AVX2's speed. A *strand* is the 8
inputs of one half of a group that have the same `k // 2 % 2`. The norms of a strand's weights and of its activations
are limited, and with them their dot product. Two adjacent activations never add up to more than 128.

Weights lie as [panel of 32 outputs][group], and a group as lines of 16 words. First comes a line of bfloat16
scales, the first half of the panel's in the low bits. Then come the codes, [step][half]: a word holds one output's
next four inputs, and with 4 bits, those 16 inputs later in its upper nibbles. Codes are offset to be unsigned.

Activations are staged as [group][row][INPUT_WORDS]: 32 signed bytes, their scale, and for each chain of dot products
a first term that cancels the weights' offset. A scale belongs to one row, so no row can affect another.
"""

import math

from .constants import GROUP, PANEL, STAGED_PART
from .functions import maximum
from .language.compiler import Kernel
from .language.integers import DOT_BIAS, HAS_SHORT_SUMS
from .language.loops import prange
from .language.pointers import Floats, Ints, Weights
from .language.primitive import inline
from .language.tiles import load_weight_pair
from .language.vectors import (
    LANES,
    Vec,
    bits_of,
    fma,
    from_bits,
    lane,
    lane_max,
    lane_numbers,
    load,
    select,
    splat,
    square_root,
    store,
    store_bytes,
    store_words,
    swap_lanes,
)
from .reductions import load_or

INPUT_SCALE, INPUT_OFFSETS, INPUT_WORDS = 8, 9, 11

_INPUT_NORM, _WEIGHT_NORM = 160.0, 201.0  # rounding adds at most the root of 2 to each; the product stays below 2**15
ROUNDER = 1.5 * 2**23
_NUM_TRIALS = 8


def group_words(bits: int) -> int:
    return bits * PANEL + LANES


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
def _codes(x: Vec, inverse_scale: Vec, bits: int) -> Vec:
    lowest, highest = splat(-127.0 if bits == 8 else -8.0), splat(127.0 if bits == 8 else 7.0)
    codes = maximum(rounded(x * inverse_scale), lowest)
    return select(codes < highest, codes, highest)


@inline
def _inverse(scale: Vec) -> Vec:
    return select(magnitude(scale) > 1e-36, 1.0 / scale, 0.0)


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
def _strand_sums(x: Vec) -> Vec:
    x = x + swap_lanes(x, 8)
    x = x + swap_lanes(x, 4)
    return x + swap_lanes(x, 1)


@inline
def _mix_weights(values: Floats) -> None:
    """The transform, on a group that lies as [input][16 outputs]. It takes the division that both operands owe."""
    for k in range(GROUP):
        store(values + k * LANES, signed(load(values + k * LANES), splat(k)) * (1 / GROUP))
    for level in range(5):
        for k in range(GROUP):
            if not k >> level & 1:
                first, second = values + k * LANES, values + (k + (1 << level)) * LANES
                a, b = load(first), load(second)
                store(first, a + b)
                store(second, a - b)


@inline
def _least_int8_scale(values: Floats, peak: Vec) -> Vec:
    largest, inverse = splat((_WEIGHT_NORM / 127) ** 2), _inverse(peak)
    for strand in range(4):
        squares = splat(0.0)
        for index in range(8):
            x = load(values + (strand // 2 * 16 + strand % 2 * 2 + index // 2 * 4 + index % 2) * LANES) * inverse
            squares = fma(x, x, squares)
        largest = maximum(squares, largest)
    return magnitude(peak) * (square_root(largest) / _WEIGHT_NORM)


@inline
def _best_scale(values: Floats, bits: int) -> Vec:
    """Of a few bfloat16 scales near the finest, the one with the least squared error."""
    peak, poison = splat(0.0), splat(0.0)
    for k in range(GROUP):
        x = load(values + k * LANES)
        peak, poison = select(magnitude(x) > magnitude(peak), x, peak), fma(x, 0.0, poison)
    finest, best, least = bits_of(_least_int8_scale(values, peak)), splat(0.0), splat(math.inf)
    for trial in range(_NUM_TRIALS):
        above = finest + (trial * 0x10000 + 0xFFFF) if bits == 8 else bits_of(peak / (0.25 * trial - 8.75)) + 0x8000
        scale = from_bits(above & -0x10000)
        inverse, error = _inverse(scale), splat(0.0)
        for k in range(GROUP):
            x = load(values + k * LANES)
            difference = x * inverse - _codes(x, inverse, bits)
            error = fma(difference, difference, error)
        error = error * (scale / peak) * (scale / peak)
        best, least = select(error < least, scale, best), select(error < least, error, least)
    return select(poison == 0.0, best, math.nan)  # a weight that is not finite must still show in the logits


@Kernel
def quantize_weights(
    start: int, stop: int, part: int, values: Floats, source: Weights, depth: int, target: Ints, words: int, bits: int
) -> None:
    """Items are the panels of a packed matrix. A group takes `words` words."""
    num_groups = (depth + GROUP - 1) // GROUP
    for index in range(start * num_groups, stop * num_groups):
        panel, first = source + index // num_groups * PANEL * depth, index % num_groups * GROUP
        group, scales = target + index * words, splat(0)
        for half in range(2):
            for k in range(0, GROUP, 2):
                even = odd = splat(0.0)
                if first + k < depth:
                    even, odd = load_weight_pair(panel + ((first + k) * PANEL + half * 2 * LANES))
                store(values + k * LANES, even)
                store(values + (k + 1) * LANES, odd)
            _mix_weights(values)
            scale = _best_scale(values, bits)
            scales = (scales >> 16) | (bits_of(scale) & -0x10000)
            for step in range(bits):
                word = splat(0)
                for slot in range(32 // bits):
                    codes = _codes(load(values + (4 * step + slot % 4 + slot // 4 * 16) * LANES), _inverse(scale), bits)
                    word = word | ((integers(codes) + (1 << bits - 1)) << (slot % 4 * 8 + slot // 4 * 4))
                store_words(group + (1 + 2 * step + half) * LANES, word)
        store_words(group, scales)


@inline
def _least_squared_scale(x: Vec) -> Vec:
    largest = maximum(magnitude(x), magnitude(x + swap_lanes(x, 1))) * (1 / 127)
    return maximum(largest * largest, _strand_sums(x * x) * _INPUT_NORM**-2)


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


@inline
def first_term(codes: Vec, factor: int, is_short: int) -> float:
    """The bits that a chain over these activations starts from: their sum times the factor, or each strand's."""
    terms = integers(_strand_sums(codes) * factor)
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


@Kernel
def embed_quantized(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    ids: Ints,
    table: Ints,
    depth: int,
    y: Floats,
    stride: int,
    words: int,
    bits: int,
) -> None:
    """It writes whole groups."""
    num_groups = (depth + GROUP - 1) // GROUP
    for row in range(start, stop):
        half, output = ids[row] % PANEL // LANES, ids[row] % LANES
        for number in prange(0, num_groups, 1):
            group, target = (
                table + (ids[row] // PANEL * num_groups + number) * words,
                y + (row * stride + number * GROUP),
            )
            for k in range(GROUP):
                word = group[(1 + k // 4 % bits * 2 + half) * LANES + output] >> (k % 4 * 8 + k // (4 * bits) * 4)
                target[k] = (word & (1 << bits) - 1) - (1 << bits - 1)
            scale = from_bits(splat(group[output] << (16 - 16 * half)) & -0x10000)
            low, high = hadamard(load(target)), hadamard(load(target + LANES))
            store(target, signed(low + high, lane_numbers()) * scale)
            store(target + LANES, signed(low - high, lane_numbers()) * scale)
