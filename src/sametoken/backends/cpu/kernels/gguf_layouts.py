"""Derives from a GGUF type's record how its weights lie in memory, and the readers that the kernels use.

A panel's block holds the file's own bytes, transposed. First come its factors, 16 bits each, as [output], and then the
rest as [word][output]. A word of codes holds bits of four consecutive inputs, one to a byte. For that, the packer
spreads a span of one byte over four. It also makes "int8" codes unsigned.
"""

import functools
from typing import NamedTuple

from ....utils.weight_types import Bits, Factor, GgufType, Multipliers
from ..simd.nibbles import E2M1_OFFSET, e2m1_bytes
from ..simd.pointers import Ints
from ..simd.primitive import inline
from ..simd.shorts import load_float16, load_shorts
from ..simd.vectors import LANES, Vec, bits_of, from_bits, select, to_floats
from .layouts import STEPS, Layout, Reader, word
from .walk import GROUP, PANEL

_EACH_BYTE = 0x01010101
_SHORT_SPANS = [(GROUP, 4, 16), (GROUP, 2, 8), (GROUP, 1, 4), (GROUP, 1, 1)]  # a block's weights, a width and a span
_LARGEST_INPUT, _LARGEST_SHORT = 127, 2**15 - 1


class Packing(NamedTuple):
    """Where the packer finds the pieces of a file's block, and what it changes."""

    first_factor: int  # a byte
    num_factors: int
    first_word: int  # the byte where all the rest starts
    num_words: int
    flipped_bits: int  # in each word
    spread_word: int  # the one whose bits are spread over its four bytes, or -1

    def word_at(self, byte: int) -> tuple[int, int]:
        """The arguments with which `layouts.word` finds a byte of the file: a shift of the block, and an index."""
        return (self.num_factors - 1) * LANES, (byte - self.first_word) // 4


@functools.cache
def packing_of(kind: GgufType) -> Packing:
    """Raises ValueError for a record that the kernels cannot read."""
    starts = sorted(factor.start for factor in (kind.scale, kind.minimum) if factor)
    factor_bytes = 1 if kind.scale.encoding == "e8m0" else 2 * len(starts)
    first_word, (num_words, spare_bytes) = 0 if starts[0] else factor_bytes, divmod(kind.num_bytes - factor_bytes, 4)
    pieces = [each for each in (kind.codes, kind.high_bits) if each]
    spread = [(each.start - first_word) // 4 for each in pieces if each.span == 1]
    rules = {
        "the factors lie side by side at one end of a block": starts[0] in (0, kind.num_bytes - factor_bytes)
        and starts[-1] - starts[0] == 2 * (len(starts) - 1),
        "the rest is whole words": not spare_bytes and not any((each.start - first_word) % 4 for each in pieces),
        "a block has 32 or 256 weights": kind.num_weights in (GROUP, 8 * GROUP),
        "a span is 32, 64 or 128, or holds all of a block of 32": all(
            each.span in (32, 64, 128) or (kind.num_weights, each.width, each.span) in _SHORT_SPANS for each in pieces
        ),
        "e2m1 codes and an e8m0 scale go together": (kind.encoding == "e2m1") == (kind.scale.encoding == "e8m0"),
        "only unsigned codes have multipliers": kind.encoding == "unsigned" or not kind.scale.multipliers,
        "a type with a minimum has one scale for 32 weights": not kind.minimum or _num_runs(kind) == 1,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"the kernels cannot read {kind.name}. They need that {broken[0]}")
    flipped_bits = 0x80 * _EACH_BYTE if kind.encoding == "int8" else 0
    return Packing(starts[0], len(starts), first_word, num_words, flipped_bits, spread[0] if spread else -1)


@functools.cache
def layout_of(kind: GgufType) -> Layout:
    packing, width = packing_of(kind), kind.codes.width + (kind.high_bits.width if kind.high_bits else 0)
    offset = kind.offset + {"unsigned": 0, "int8": 128, "e2m1": E2M1_OFFSET}[kind.encoding]
    largest_code = 2 * E2M1_OFFSET if kind.encoding == "e2m1" else 2**width - 1
    return Layout(
        kind.name,
        codes=_codes_reader(kind, packing),
        scale=_factor_reader(kind.scale, packing, kind.scale.is_negated),
        num_words=packing.num_factors * LANES + packing.num_words * PANEL,
        offset=offset,
        minimum=kind.minimum and _factor_reader(kind.minimum, packing, not kind.minimum.is_negated),
        num_runs=_num_runs(kind),
        num_groups=kind.num_weights // GROUP,
        short_steps=_short_steps(largest_code, offset, _num_runs(kind)),
        is_bytes=kind.codes.width == 8,
    )


def _num_runs(kind: GgufType) -> int:
    return 2 if kind.scale.multipliers and kind.scale.multipliers.encoding == "int8" else 1


def _short_steps(largest_code: int, offset: int, num_runs: int) -> int:
    """Each step adds two products to a 16-bit sum. Half a group can be summed apart only if there is no offset."""
    fitting_steps = _LARGEST_SHORT // (2 * _LARGEST_INPUT * max(offset, largest_code - offset))
    if fitting_steps >= STEPS // num_runs:
        return STEPS
    return STEPS // 2 if fitting_steps >= STEPS // 2 and not offset else 0


def _codes_reader(kind: GgufType, packing: Packing) -> Reader:
    low, high = (_bits_reader(bits, packing) for bits in (kind.codes, kind.high_bits or kind.codes))
    has_high_bits, low_width, is_e2m1 = bool(kind.high_bits), kind.codes.width, kind.encoding == "e2m1"

    @inline
    def read(block: Ints, half: int, group: int, step: int) -> Vec:
        codes = low(block, half, group, step)
        if has_high_bits:
            codes = codes | (high(block, half, group, step) << low_width)
        return e2m1_bytes(codes) if is_e2m1 else codes

    return read


def _bits_reader(bits: Bits, packing: Packing) -> Reader:
    """A step is a constant in the kernels and a group is not, so the two are never mixed in a shift or a mask."""
    (shift, first), width, mask = packing.word_at(bits.start), bits.width, (2**bits.width - 1) * _EACH_BYTE
    span_steps, span_groups, spans_per_byte = max(bits.span // 4, 1), max(bits.span // GROUP, 1), 8 // width
    log_groups, log_spans = span_groups.bit_length() - 1, spans_per_byte.bit_length() - 1

    @inline
    def within_one_group(block: Ints, half: int, group: int, step: int) -> Vec:
        return (word(block + shift, half, first + step % span_steps) >> step // span_steps * width) & mask

    @inline
    def by_whole_groups(block: Ints, half: int, group: int, step: int) -> Vec:
        span = group >> log_groups
        line = (span >> log_spans) * span_groups + (group & (span_groups - 1))
        lines = block + (shift + line * STEPS * PANEL)
        return (word(lines, half, first + step) >> (span & (spans_per_byte - 1)) * width) & mask

    return by_whole_groups if bits.span >= GROUP else within_one_group


def _factor_reader(factor: Factor, packing: Packing, is_negated: bool) -> Reader:
    line, is_e8m0 = (factor.start - packing.first_factor) // 2 * LANES, factor.encoding == "e8m0"
    has_multipliers = bool(factor.multipliers)
    multipliers = _multipliers_reader(factor.multipliers or Multipliers(0, "int8"), packing)

    @inline
    def read(block: Ints, half: int, group: int, run: int) -> Vec:
        shorts = block + (line + half * LANES // 2)
        if has_multipliers:
            integers = multipliers(block, half, group, run)
            value = load_float16(shorts) * to_floats(integers)
        else:
            value = _halved_e8m0(load_shorts(shorts) & 0xFF) if is_e8m0 else load_float16(shorts)
        return from_bits(bits_of(value) ^ -(2**31)) if is_negated else value

    return read


@inline
def _halved_e8m0(exponent: Vec) -> Vec:
    """Half of the stored power of two, since E2M1 codes are doubled. The two lowest are subnormal."""
    return from_bits(select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))


def _multipliers_reader(multipliers: Multipliers, packing: Packing) -> Reader:
    (shift, first), field = packing.word_at(multipliers.start), int(multipliers.encoding == "k_minima")

    @inline
    def signed_byte(block: Ints, half: int, group: int, run: int) -> Vec:
        byte = word(block + shift, half, first + (group >> 1)) >> ((group & 1) * 2 + run) * 8
        return ((byte & 0xFF) ^ 0x80) - 0x80

    @inline
    def six_bits(block: Ints, half: int, group: int, run: int) -> Vec:
        """Three words hold those of the scales and the minima, the last four of each in two pieces."""
        bits = word(block + shift, half, first + field) >> (group & 3) * 8
        if group >= 4:
            bits = ((word(block + shift, half, first + 2) >> ((group & 3) * 8 + field * 4)) & 15) | ((bits >> 2) & 0x30)
        return bits & 63

    return signed_byte if multipliers.encoding == "int8" else six_bits
