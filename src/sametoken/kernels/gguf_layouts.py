"""Derives from a GGUF type's record how its weights lie in memory, and the readers that the kernels use.

A panel's block holds the file's own bytes, transposed. First come its factors, 16 bits each, as [output], and then the
rest as [word][output]. A word of codes holds bits of four consecutive inputs, one to a byte. For that, the packer
spreads a span of one byte over four. It also makes "int8" codes unsigned.
"""

import functools
from typing import NamedTuple

from ..utils.weight_types import IQ4_VALUES, Bits, Factor, GgufType, Multipliers
from .constants import GROUP, PANEL
from .gguf_multipliers import multipliers_reader
from .language.cpu.integers import DOT_BIAS
from .language.nibbles import E2M1_BYTES, E2M1_OFFSET, byte_table
from .language.pointers import Ints
from .language.primitive import inline
from .language.shorts import load_float16, load_shorts
from .language.vectors import LANES, Vec, bits_of, from_bits, select, to_floats
from .layouts import Layout, Reader, word
from .readers import STEPS

_EACH_BYTE = 0x01010101
_GROUP_SPANS = [(4, 16), (2, 8), (1, 4)]  # the widths and spans that hold one group
_TABLES = {"e2m1": E2M1_BYTES, "iq4": [value + 128 for value in IQ4_VALUES]}
_ENCODING_OFFSETS = {"unsigned": 0, "int8": 128, "e2m1": E2M1_OFFSET, "iq4": 128}
_LARGEST_INPUT, _LARGEST_SHORT = 127, 2**15 - 1


class Packing(NamedTuple):
    """Where the packer finds the pieces of a file's block, and what it changes."""

    first_factor: int  # a byte
    num_factors: int
    first_word: int  # the byte where all the rest starts
    num_words: int
    flipped_bits: int  # in each word
    spread_word: int  # the one whose bits are spread over its four bytes, or -1

    @property
    def panel_words(self) -> int:
        """In a panel's block."""
        return self.num_factors * LANES + self.num_words * PANEL

    def word_at(self, byte: int) -> tuple[int, int]:
        """The arguments with which `layouts.word` finds a byte of the file: a shift of the block, and an index."""
        return (self.num_factors - 1) * LANES, (byte - self.first_word) // 4


@functools.cache
def packing_of(kind: GgufType) -> Packing:
    """Raises ValueError for a record that the kernels cannot read."""
    starts = sorted(factor.start for factor in (kind.scale, kind.minimum) if factor)
    if (multipliers := kind.scale.multipliers) and multipliers.encoding == "iq4_xs":
        starts.append(multipliers.start)  # their high bits lie as a factor does
    factor_bytes = 1 if kind.scale.encoding == "e8m0" else 2 * len(starts)
    first_word, (num_words, spare_bytes) = 0 if starts[0] else factor_bytes, divmod(kind.num_bytes - factor_bytes, 4)
    pieces = [each for each in (kind.codes, kind.high_bits) if each]
    spread = [(each.start - first_word) // 4 for each in pieces if each.span == 1]
    rules = {
        "the factors lie side by side at one end of a block": starts[0] in (0, kind.num_bytes - factor_bytes)
        and starts[-1] - starts[0] == 2 * (len(starts) - 1),
        "the rest is whole words": not spare_bytes and not any((each.start - first_word) % 4 for each in pieces),
        "a block has 32 or 256 weights": kind.num_weights in (GROUP, 8 * GROUP),
        "a span is 32, 64 or 128, or holds one group of 32": all(
            each.span in (32, 64, 128)
            or (each.width, each.span) in _GROUP_SPANS
            or (kind.num_weights, each.width, each.span) == (GROUP, 1, 1)
            for each in pieces
        ),
        "e2m1 codes and an e8m0 scale go together": (kind.encoding == "e2m1") == (kind.scale.encoding == "e8m0"),
        "only a float16 has multipliers": kind.scale.encoding == "float16" or not kind.scale.multipliers,
        "a minimum covers the same weights as a scale": _num_runs(kind.minimum or kind.scale) == _num_runs(kind.scale),
        "a type with two minima in a group has no offset": not _has_two_minima(kind)
        or (kind.encoding, kind.offset) == ("unsigned", 0),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"the kernels cannot read {kind.name}. They need that {broken[0]}")
    flipped_bits = 0x80 * _EACH_BYTE if kind.encoding == "int8" else 0
    return Packing(starts[0], len(starts), first_word, num_words, flipped_bits, spread[0] if spread else -1)


@functools.cache
def layout_of(kind: GgufType) -> Layout:
    packing, width = packing_of(kind), kind.codes.width + (kind.high_bits.width if kind.high_bits else 0)
    offset, num_runs = kind.offset + _ENCODING_OFFSETS[kind.encoding], _num_runs(kind.scale)
    largest_code = max(_TABLES[kind.encoding]) if kind.encoding in _TABLES else 2**width - 1
    # Two minima take the places of the inputs' first terms. With the instruction's own bias as offset, those are zero.
    bias = DOT_BIAS if _has_two_minima(kind) else 0
    return Layout(
        kind.name,
        codes=_codes_reader(kind, packing, bias),
        scale=_factor_reader(kind.scale, packing, kind.scale.is_negated),
        num_words=packing.panel_words,
        offset=offset + bias,
        minimum=kind.minimum and _factor_reader(kind.minimum, packing, not kind.minimum.is_negated),
        num_runs=num_runs,
        num_groups=kind.num_weights // GROUP,
        short_steps=_short_steps(largest_code, offset, num_runs),
        is_bytes=kind.codes.width == 8,
    )


def _num_runs(factor: Factor) -> int:
    return GROUP // factor.multipliers.run_length if factor.multipliers else 1


def _has_two_minima(kind: GgufType) -> bool:
    return bool(kind.minimum and _num_runs(kind.minimum) == 2)


def _short_steps(largest_code: int, offset: int, num_runs: int) -> int:
    """Each step adds two products to a 16-bit sum. Half a group can be summed apart only if there is no offset."""
    fitting_steps = _LARGEST_SHORT // (2 * _LARGEST_INPUT * max(offset, largest_code - offset))
    if fitting_steps >= STEPS // num_runs:
        return STEPS
    return STEPS // 2 if fitting_steps >= STEPS // 2 and not offset else 0


def _codes_reader(kind: GgufType, packing: Packing, bias: int) -> Reader:
    low, high = (_bits_reader(bits, packing) for bits in (kind.codes, kind.high_bits or kind.codes))
    has_high_bits, low_width, has_table = bool(kind.high_bits), kind.codes.width, kind.encoding in _TABLES
    look_up, bias_bits = byte_table(_TABLES.get(kind.encoding, range(16))), -0x7F7F7F80 if bias else 0

    @inline
    def read(block: Ints, half: int, group: int, step: int) -> Vec:
        codes = low(block, half, group, step)
        if has_high_bits:
            codes = codes | (high(block, half, group, step) << low_width)
        return look_up(codes) if has_table else codes | bias_bits

    return read


def _bits_reader(bits: Bits, packing: Packing) -> Reader:
    """A step is a constant in the kernels and a group is not, so the two are never mixed in a shift or a mask."""
    (shift, first), width, mask = packing.word_at(bits.start), bits.width, (2**bits.width - 1) * _EACH_BYTE
    span_steps, span_groups, spans_per_byte = max(bits.span // 4, 1), max(bits.span // GROUP, 1), 8 // width
    log_groups, log_spans = span_groups.bit_length() - 1, spans_per_byte.bit_length() - 1

    @inline
    def within_one_group(block: Ints, half: int, group: int, step: int) -> Vec:
        lines = block + (shift + group * width * PANEL)
        return (word(lines, half, first + step % span_steps) >> step // span_steps * width) & mask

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
    multipliers = multipliers_reader(factor.multipliers or Multipliers(0, "int8"), packing.word_at)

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
