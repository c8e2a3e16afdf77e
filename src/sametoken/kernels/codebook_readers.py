"""For each `CodebookType`, the reader that decodes 32 weights of 16 outputs to bytes and scales.

Every weight of these types is a scale times a small integer, with no rounding. A reader's arguments are:
- `block`, the file's block without its float16 scale, as [word][output];
- the `group` of the block;
- `unit`, that float16 scale;
- the type's `tables`, which `codebook_tables` describes;
- the `target`, which takes a line of codes for each step and then each run's scale.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..utils.weight_types import CodebookType
from .constants import GROUP, PANEL
from .gguf_layouts import Packing
from .language.codebooks import look_up_entries, select_bytes, ternary_digits
from .language.lines import set_line
from .language.loops import unrolled
from .language.nibbles import E2M1_BYTES, E2M1_OFFSET, byte_table, look_up_at
from .language.pointers import Ints
from .language.primitive import inline
from .language.shorts import float16_of, load_float16
from .language.vectors import LANES, Vec, bits_of, from_bits, load_words, select, to_floats
from .readers import STEPS, Decoder

ENTRIES = 2 * LANES
"""Where a codebook's entries start among the words of its tables."""

# A code is its integer plus one of these. Below 16, a CPU without dot products can sum a group in 16 bits.
SMALL_OFFSET, LARGE_OFFSET = 16, 128
_EACH_BYTE = 0x01010101
_POWERS_OF_THREE = sum(3**digit << 8 * digit for digit in range(5))  # one to a byte
_e2m1_bytes = byte_table(E2M1_BYTES)


class Reader(NamedTuple):
    read: Callable[[Ints, int, Vec, Ints, Any], None]
    offset: int
    num_runs: int = 1  # of weights that share a scale, in a group


@inline
def _word(block: Ints, index: int) -> Vec:
    return load_words(block + index * PANEL)


@inline
def _field(block: Ints, first: int, index: int, width: int) -> Vec:
    """An item of an array of `width`-bit integers, which starts at the word `first`."""
    return (_word(block, first + index * width // 32) >> index * width % 32) & (1 << width) - 1


@inline
def _store_scale(target: Any, run: int, scale: Vec) -> None:
    set_line(target, STEPS + run, bits_of(scale))


@inline
def _store_odd_multiple(target: Any, run: int, unit: Vec, number: Vec) -> None:
    _store_scale(target, run, unit * to_floats(number + number + 1))


@inline
def _indices(low_bytes: Vec, high_bits: Vec, width: int) -> tuple[Vec, Vec]:
    """Indices 0 and 2 of four, and then 1 and 3. Each has a byte of the first word, below `width` bits of the other."""
    high = (high_bits << 8) | (high_bits << 24 - 2 * width)
    even = (low_bytes & 0x00FF00FF) | (high & 0x07000700)
    return even, ((low_bytes >> 8) & 0x00FF00FF) | ((high >> width) & 0x07000700)


@inline
def _nibbles(entries: tuple[Vec, Vec], index: int) -> Vec:
    """One of four entries, which lie as `_indices` do, with a nibble in each byte."""
    entry = (entries[1] if index & 1 else entries[0]) >> index // 2 * 16
    return (entry & 0x0F0F) | ((entry << 12) & 0x0F0F0000)


@inline
def _codes_of_eight(entries: tuple[Vec, Vec], tables: Ints, step: int) -> Vec:
    return look_up_at(tables + step % 2 * LANES, _nibbles(entries, step // 2))


@inline
def _signed(codes: Vec, offset: int, signs: Vec, step: int) -> Vec:
    """`signs` has a bit for each weight of the group."""
    return select_bytes(signs >> step // 2 * 8, 0x08040201 << step % 2 * 4, 2 * offset * _EACH_BYTE - codes, codes)


@inline
def _with_parity(sevens: Vec) -> Vec:
    """Four times seven signs become four times eight. The eighth makes the number of negative weights even."""
    signs = (sevens & 0x7F) | ((sevens << 1) & 0x7F00) | ((sevens << 2) & 0x7F0000) | ((sevens << 3) & 0x7F000000)
    parity = signs ^ (signs << 4)
    parity = parity ^ (parity << 2)
    return signs | ((parity ^ (parity << 1)) & 0x80 * _EACH_BYTE)


@inline
def _store_iq2(target: Any, entries: tuple[Vec, Vec], tables: Ints, signs: Vec) -> None:
    for step in unrolled(range(STEPS)):
        set_line(target, step, _signed(_codes_of_eight(entries, tables, step), LARGE_OFFSET, signs, step))


@inline
def _store_iq3(target: Any, run: int, entries: tuple[Vec, Vec], tables: Ints, offset: int, signs: Vec) -> None:
    """Stores half a group."""
    for index in unrolled(range(4)):
        codes = look_up_at(tables, _nibbles(entries, index))
        set_line(target, 4 * run + index, _signed(codes, offset, signs, 4 * run + index))


@inline
def _store_iq1(target: Any, entries: tuple[Vec, Vec], tables: Ints, flags: Vec, flag_stride: int) -> None:
    """The table adds an eighth to each weight. Where an entry's flag is set, an eighth is taken off instead."""
    for step in unrolled(range(STEPS)):
        codes, is_lower = _codes_of_eight(entries, tables, step), (flags & 1 << step // 2 * flag_stride) > 0
        set_line(target, step, select(is_lower, codes - 2 * _EACH_BYTE, codes))


@inline
def _iq1_s(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    rest = _field(block, 8, group, 16)
    entries = look_up_entries(tables + ENTRIES, 2048, _indices(_word(block, group), rest, 3))
    _store_iq1(target, entries, tables, rest >> 15, 0)
    _store_odd_multiple(target, 0, unit * 0.125, (rest >> 12) & 7)


@inline
def _iq1_m(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    """Its float16 scale lies in the highest nibbles of four 16-bit words, above the runs' multipliers."""
    low, high, rest = _word(block, 12), _word(block, 13), _field(block, 8, group, 16)
    bits = ((low >> 12) & 0xF) | ((low >> 24) & 0xF0) | ((high >> 4) & 0xF00) | ((high >> 16) & 0xF000)
    unit, multipliers = float16_of(bits) * 0.125, _field(block, 12, group // 2, 16) >> group % 2 * 6
    entries = look_up_entries(tables + ENTRIES, 2048, _indices(_word(block, group), rest, 4))
    _store_iq1(target, entries, tables, rest >> 3, 4)
    for run in unrolled(range(2)):
        _store_odd_multiple(target, run, unit, (multipliers >> 3 * run) & 7)


@inline
def _iq2_xxs(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    indices, rest = _word(block, 2 * group), _word(block, 2 * group + 1)
    entries = look_up_entries(tables + ENTRIES, 256, (indices, indices >> 8))
    _store_iq2(target, entries, tables, _with_parity(rest))
    _store_odd_multiple(target, 0, unit * 0.125, rest >> 28)


@inline
def _iq2_xs(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    """Eight weights have 16 bits: nine of an index, and seven of signs."""
    low, high = _word(block, 2 * group), _word(block, 2 * group + 1)
    even, odd = (low & 0xFFFF) | (high << 16), (low >> 16) | (high & -0x10000)
    sevens = ((low >> 9) & 0x7F) | (low >> 25 << 7) | ((high & 0xFE00) << 5) | (high >> 25 << 21)
    entries = look_up_entries(tables + ENTRIES, 512, (even, odd))
    _store_iq2(target, entries, tables, _with_parity(sevens))
    for run in unrolled(range(2)):
        _store_odd_multiple(target, run, unit * 0.125, _field(block, 16, 2 * group + run, 4))


@inline
def _iq2_s(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    indices = _indices(_word(block, group), _field(block, 16, group, 8), 2)
    entries = look_up_entries(tables + ENTRIES, 1024, indices)
    _store_iq2(target, entries, tables, _word(block, 8 + group))
    for run in unrolled(range(2)):
        _store_odd_multiple(target, run, unit * 0.125, _field(block, 18, 2 * group + run, 4))


@inline
def _iq3_xxs(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    rest = _word(block, 16 + group)
    signs = _with_parity(rest)
    for run in unrolled(range(2)):
        indices = _word(block, 2 * group + run)
        entries = look_up_entries(tables + ENTRIES, 256, (indices, indices >> 8))
        _store_iq3(target, run, entries, tables, LARGE_OFFSET, signs)
    _store_odd_multiple(target, 0, unit * 0.25, rest >> 28)


@inline
def _iq3_s(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    signs = _word(block, 18 + group)
    for run in unrolled(range(2)):
        indices = _indices(_word(block, 2 * group + run), _field(block, 16, 2 * group + run, 4), 1)
        entries = look_up_entries(tables + ENTRIES, 512, indices)
        _store_iq3(target, run, entries, tables, SMALL_OFFSET, signs)
    _store_odd_multiple(target, 0, unit, _field(block, 26, group, 4))


@inline
def _tq1_0(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    """Each of five digits of eight words holds 32 weights. Then come five digits of four words, and four of one."""
    for step in unrolled(range(STEPS)):
        if group < 5:
            index, digit = step, group
        elif group < 7 or step < 4:
            index, digit = 8 + step % 4, 2 * (group - 5) + step // 4
        else:
            index, digit = 12, step - 4
        set_line(target, step, ternary_digits(_word(block, index), _POWERS_OF_THREE >> 8 * digit))
    _store_scale(target, 0, unit)


@inline
def _tq2_0(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    for step in unrolled(range(STEPS)):
        set_line(target, step, (_word(block, group // 4 * STEPS + step) >> group % 4 * 2) & 3 * _EACH_BYTE)
    _store_scale(target, 0, unit)


@inline
def _halved_e4m3(byte: Vec) -> Vec:
    """Half of an unsigned E4M3 float, since E2M1 codes are doubled. The format reads its NaN as zero."""
    bits = byte & 0x7F
    value = select(bits < 8, to_floats(bits) * 2.0**-10, from_bits((bits << 20) + (119 << 23)))
    return select(byte == 0x7F, 0.0, value)


@inline
def _nvfp4(block: Ints, group: int, unit: Vec, tables: Ints, target: Any) -> None:
    """Sixteen weights have a byte of scale, the low nibbles of two words, and then their high nibbles."""
    for step in unrolled(range(STEPS)):
        nibbles = _word(block, 1 + 4 * group + step // 4 * 2 + step % 2) >> (step & 2) * 2
        set_line(target, step, _e2m1_bytes(nibbles & 15 * _EACH_BYTE))
    for run in unrolled(range(2)):
        _store_scale(target, run, _halved_e4m3(_field(block, 0, 2 * group + run, 8)))


READERS = {
    "IQ1_S": Reader(_iq1_s, SMALL_OFFSET),
    "IQ1_M": Reader(_iq1_m, SMALL_OFFSET, num_runs=2),
    "IQ2_XXS": Reader(_iq2_xxs, LARGE_OFFSET),
    "IQ2_XS": Reader(_iq2_xs, LARGE_OFFSET, num_runs=2),
    "IQ2_S": Reader(_iq2_s, LARGE_OFFSET, num_runs=2),
    "IQ3_XXS": Reader(_iq3_xxs, LARGE_OFFSET),
    "IQ3_S": Reader(_iq3_s, SMALL_OFFSET),
    "TQ1_0": Reader(_tq1_0, 1),
    "TQ2_0": Reader(_tq2_0, 1),
    "NVFP4": Reader(_nvfp4, E2M1_OFFSET, num_runs=2),
}


def codebook_packing(kind: CodebookType) -> Packing:
    num_factors = int(kind.scale_start is not None)
    first_word = 0 if kind.scale_start else 2 * num_factors
    return Packing(kind.scale_start or 0, num_factors, first_word, kind.num_bytes // 4, 0, -1)


@functools.cache
def codebook_decoder(kind: CodebookType) -> Decoder:
    """A panel's block holds the file's own bytes, transposed as `gguf_layouts` describes."""
    (read, offset, num_runs), packing = READERS[kind.name], codebook_packing(kind)
    scale_words = packing.num_factors * LANES

    @inline
    def decode(block: Ints, tables: Ints, half: int, group: int, lines: Any) -> None:
        read(block + (scale_words + half * LANES), group, load_float16(block + half * LANES // 2), tables, lines)

    return Decoder(kind.name, decode, packing.panel_words, kind.num_weights // GROUP, offset, num_runs)
