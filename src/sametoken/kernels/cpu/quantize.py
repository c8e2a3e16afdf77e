"""Rounds weights to 8 or 4 bits, in groups that are mixed as `rounding` describes, and lie as `layouts.BY_BITS` do."""

import math

from ..constants import GROUP, PANEL
from ..functions import maximum
from ..language.compiler import Kernel
from ..language.pointers import Floats, Ints, Weights
from ..language.primitive import inline
from ..language.shorts import load_weight_pair
from ..language.vectors import (
    LANES,
    Vec,
    bits_of,
    fma,
    from_bits,
    load,
    select,
    splat,
    square_root,
    store,
    store_words,
)
from ..rounding import WEIGHT_NORM, integers, magnitude, rounded, signed

_NUM_TRIALS = 8


@inline
def _codes(x: Vec, inverse_scale: Vec, bits: int) -> Vec:
    lowest, highest = splat(-127.0 if bits == 8 else -8.0), splat(127.0 if bits == 8 else 7.0)
    codes = maximum(rounded(x * inverse_scale), lowest)
    return select(codes < highest, codes, highest)


@inline
def _inverse(scale: Vec) -> Vec:
    return select(magnitude(scale) > 1e-36, 1.0 / scale, 0.0)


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
    largest, inverse = splat((WEIGHT_NORM / 127) ** 2), _inverse(peak)
    for strand in range(4):
        squares = splat(0.0)
        for index in range(8):
            x = load(values + (strand // 2 * 16 + strand % 2 * 2 + index // 2 * 4 + index % 2) * LANES) * inverse
            squares = fma(x, x, squares)
        largest = maximum(squares, largest)
    return magnitude(peak) * (square_root(largest) / WEIGHT_NORM)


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
