"""Rounds weights and activations to small integers, in groups of 32 inputs that share a scale.

Weights lie as [panel of 32 outputs][group], and a group as lines of 16 words. First comes a line of bfloat16
scales, the first half of the panel's in the low bits. Then come the codes, [step][half]: a word holds one output's
next four inputs, and with 4 bits, those 16 inputs later in its upper nibbles. 8-bit codes are signed; 4-bit ones are
offset by 8.

Activations are staged as [group][row][INPUT_WORDS]: 32 signed bytes, their scale, and their sum times minus the
weights' offset. A scale belongs to one row, so no row can affect another.
"""

import math

import numpy as np

from ..simd.compiler import Kernel
from ..simd.integers import load_words, store_bytes, store_words
from ..simd.pointers import Floats, Ints, Weights
from ..simd.primitive import inline
from ..simd.tiles import load_weight_pair
from ..simd.vectors import (
    LANES,
    Vec,
    bits_of,
    fma,
    from_bits,
    lane,
    lane_max,
    lane_sum,
    load,
    select,
    splat,
    store,
    to_floats,
)
from .functions import maximum
from .matmul import PANEL
from .reductions import load_or

GROUP = 32
INPUT_SCALE, INPUT_OFFSET, INPUT_WORDS = 8, 9, 10
INT4_BIAS = 8

_ROUNDER = 1.5 * 2**23
_NUM_TRIALS = 8


def group_words(bits: int) -> int:
    return bits * PANEL + LANES


@inline
def _rounded(x: Vec) -> Vec:
    return x + _ROUNDER - _ROUNDER


@inline
def _integers(rounded: Vec) -> Vec:
    return bits_of(rounded + _ROUNDER) - bits_of(splat(_ROUNDER))


@inline
def _magnitude(x: Vec) -> Vec:
    return from_bits(bits_of(x) & 0x7FFFFFFF)


@inline
def _codes(x: Vec, inverse_scale: Vec, bits: int) -> Vec:
    lowest, highest = splat(-127.0 if bits == 8 else -8.0), splat(127.0 if bits == 8 else 7.0)
    codes = maximum(_rounded(x * inverse_scale), lowest)
    return select(codes < highest, codes, highest)


@inline
def _inverse(scale: Vec) -> Vec:
    return select(_magnitude(scale) > 1e-36, 1.0 / scale, 0.0)


@inline
def _best_scale(values: Floats, bits: int) -> Vec:
    """Of a few scales that put the largest weight near the lowest code, the one with the least squared error."""
    peak, poison = splat(0.0), splat(0.0)
    for k in range(GROUP):
        x = load(values + k * LANES)
        peak, poison = select(_magnitude(x) > _magnitude(peak), x, peak), fma(x, 0.0, poison)
    best, least = splat(0.0), splat(math.inf)
    for trial in range(_NUM_TRIALS):
        scale = peak / (0.8 * trial - 127.4 if bits == 8 else 0.25 * trial - 8.75)
        scale = from_bits((bits_of(scale) + 0x8000) & -0x10000)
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
            scale = _best_scale(values, bits)
            scales = (scales >> 16) | (bits_of(scale) & -0x10000)
            for step in range(bits):
                word = splat(0)
                for slot in range(32 // bits):
                    codes = _integers(
                        _codes(load(values + (4 * step + slot % 4 + slot // 4 * 16) * LANES), _inverse(scale), bits)
                    )
                    codes = codes & 0xFF if bits == 8 else codes + INT4_BIAS
                    word = word | (codes << (slot % 4 * 8 + slot // 4 * 4))
                store_words(group + (1 + 2 * step + half) * LANES, word)
        store_words(group, scales)


@Kernel
def stage_quantized(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    stride: int,
    width: int,
    staged: Floats,
    group_stride: int,
    weight_bias: int,
) -> None:
    for row in range(start, stop):
        for first in range(0, width, GROUP):
            low = load_or(x + row * stride, first, width, 0.0)
            high = load_or(x + row * stride, first + LANES, width, 0.0)
            scale = splat(lane_max(maximum(_magnitude(low), maximum(_magnitude(high), splat(0.0))))) / 127.0
            inverse, target = _inverse(scale), staged + (first // GROUP * group_stride + row * INPUT_WORDS)
            low_codes, high_codes = _codes(low, inverse, 8), _codes(high, inverse, 8)
            store_bytes(target, _integers(low_codes))
            store_bytes(target + LANES // 4, _integers(high_codes))
            target[INPUT_SCALE] = lane(scale, 0) + lane_sum(fma(low, 0.0, high * 0.0))  # carries a NaN along
            target[INPUT_OFFSET] = lane(from_bits(splat(-weight_bias * np.int64(lane_sum(low_codes + high_codes)))), 0)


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
    num_groups = (depth + GROUP - 1) // GROUP
    for row in range(start, stop):
        half, output = ids[row] % PANEL // LANES, ids[row] % LANES
        for k in range(depth):
            group = table + (ids[row] // PANEL * num_groups + k // GROUP) * words
            word = load_words(group + (1 + k // 4 % bits * 2 + half) * LANES) >> (k % 4 * 8)
            codes = ((word & 0xFF) ^ 0x80) - 0x80 if bits == 8 else ((word >> (k % GROUP // 16 * 4)) & 0xF) - INT4_BIAS
            scales = (load_words(group) << (16 - 16 * half)) & -0x10000
            y[row * stride + k] = lane(to_floats(codes) * from_bits(scales), output)
