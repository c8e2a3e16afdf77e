"""What the integer product needs to know of a type of weights. A weight is `scale * (code - offset) - minimum`.

Weights lie as [panel of 32 outputs][block]. A *step* is four inputs, and a *group* is 32.
A `Reader` gives 16 outputs, one `half` of the panel, for a `group` of the block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from .constants import PANEL
from .language.lines import set_line
from .language.loops import unrolled
from .language.pointers import Ints
from .language.primitive import inline
from .language.vectors import LANES, Vec, bits_of, from_bits, load_words
from .readers import STEPS, Decoder

MAX_FACTORS = 4
_NIBBLES = 0x0F0F0F0F

Reader: TypeAlias = Callable[[Ints, int, int, int], Vec]


class Layout(NamedTuple):
    name: str
    codes: Reader  # for a step
    scale: Reader  # for a run
    num_words: int  # in a panel's block
    offset: int = 0
    minimum: Reader | None = None  # for a run
    num_runs: int = 1  # of steps that share a scale and a minimum, in a group
    num_groups: int = 1  # in a block
    short_steps: int = STEPS  # how many can be summed in 16 bits. With none, even two products can leave them
    is_bytes: bool = False  # whether each code is a byte already, so that unpacking gains nothing

    @property
    def num_factors(self) -> int:
        """A group that is unpacked has each run's scale, and then each run's minimum."""
        return self.num_runs * (2 if self.minimum else 1)


def factors_reader(kind: Layout) -> Reader:
    """Reads a group's factors by their index, which must be a constant."""
    scale, minimum, num_runs = kind.scale, kind.minimum or kind.scale, kind.num_runs

    @inline
    def read(block: Ints, half: int, group: int, index: int) -> Vec:
        return scale(block, half, group, index) if index < num_runs else minimum(block, half, group, index - num_runs)

    return read


@functools.cache
def decoder_of(kind: Layout) -> Decoder:
    codes, factor, num_factors = kind.codes, factors_reader(kind), kind.num_factors

    @inline
    def decode(block: Ints, side: Ints, half: int, group: int, lines: Any) -> None:
        for step in unrolled(range(STEPS)):
            set_line(lines, step, codes(block, half, group, step))
        for index in unrolled(range(num_factors)):
            set_line(lines, STEPS + index, bits_of(factor(block, half, group, index)))

    return Decoder(kind.name, decode, kind.num_words, kind.num_groups, kind.offset, kind.num_runs, bool(kind.minimum))


def group_words(bits: int) -> int:
    return bits * PANEL + LANES


@inline
def word(block: Ints, half: int, index: int) -> Vec:
    """After a line of scales."""
    return load_words(block + (LANES + index * PANEL + half * LANES))


@inline
def _nibble_codes(block: Ints, half: int, group: int, step: int) -> Vec:
    return (word(block, half, step & 3) >> (step & 4)) & _NIBBLES


@inline
def _byte_codes(block: Ints, half: int, group: int, step: int) -> Vec:
    return word(block, half, step)


@inline
def _bfloat16_scale(block: Ints, half: int, group: int, run: int) -> Vec:
    return from_bits((load_words(block) << (16 - 16 * half)) & -0x10000)


BY_BITS = {
    4: Layout("int4", _nibble_codes, _bfloat16_scale, group_words(4), offset=8),
    8: Layout("int8", _byte_codes, _bfloat16_scale, group_words(8), offset=128, short_steps=STEPS // 2, is_bytes=True),
}
"""Those that sametoken quantises.

Weights lie as [panel of 32 outputs][group], and a group as lines of 16 words. First comes a line of bfloat16
scales, the first half of the panel's in the low bits. Then come the codes, [step][half]: a word holds one output's
next four inputs, and with 4 bits, those 16 inputs later in its upper nibbles. Codes are offset to be unsigned.
"""
