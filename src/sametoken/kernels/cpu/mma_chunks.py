"""What the products on matrix instructions share: a chunk of a panel, unpacked to signed bytes and floats.

An unpacked group starts with its codes, as [step][32 outputs]. Each is `code - offset`, so a dot product needs no first
term, which would cost an addition for each output. Then come its factors, as `Layout.num_factors` orders them.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..constants import PANEL
from ..language.pointers import Floats, Ints, as_floats, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, store_words
from ..layouts import Layout, factors_reader
from ..readers import STEPS

FACTORS = STEPS * PANEL
"""Where an unpacked group's scales start."""

_EACH_BYTE, _SIGN_BITS = 0x01010101, -0x7F7F7F80


class ChunkProduct(NamedTuple):
    """One instruction set's functions for one type of weights."""

    begin: Callable[[Ints, int], None]  # takes the scratch and the task's number of rows
    unpack: Callable[[Ints, int, Ints], None]  # takes a chunk, its number of groups and the scratch
    multiply: Callable[..., None]  # adds the unpacked chunk's links to every row's chains
    end: Callable[[], None]


def unpacker(
    kind: Layout,
    unpacked_words: int,
    arrange_steps: Callable[[Vec, Vec], tuple[Vec, Vec]],
    store_factors: Callable[[Floats, Vec], None],
) -> Callable[[Ints, int, Ints], None]:
    """A group takes `unpacked_words`. The two functions put 16 outputs in the order that an instruction set wants."""
    codes, factor, num_factors = kind.codes, factors_reader(kind), kind.num_factors
    block_groups, block_words = kind.num_groups, kind.num_words
    has_offset, complement = bool(kind.offset), (128 - kind.offset) * _EACH_BYTE
    factor_words = (unpacked_words - FACTORS) // (2 * num_factors)  # for 16 outputs

    @inline
    def signed_codes(block: Ints, half: int, group: int, step: int) -> Vec:
        unsigned = codes(block, half, group, step)
        return (unsigned + complement) ^ _SIGN_BITS if has_offset else unsigned  # no byte carries into the next

    @inline
    def unpack(blocks: Ints, num_groups: int, target: Ints) -> None:
        for number in range(num_groups):
            block, group = blocks + number // block_groups * block_words, number % block_groups
            for half in range(2):
                lines, factors = target + half * LANES, as_floats(target) + (FACTORS + half * factor_words)
                for index in range(num_factors):
                    store_factors(factors + 2 * index * factor_words, factor(block, half, group, index))
                for step in range(0, STEPS, 2):
                    pair = arrange_steps(
                        signed_codes(block, half, group, step), signed_codes(block, half, group, step + 1)
                    )
                    store_words(lines + step * PANEL, pair[0])
                    store_words(lines + (step + 1) * PANEL, pair[1])
            target = target + unpacked_words

    return unpack


@inline
def _fetch_lines(ahead: Ints, first: int, end: int) -> None:
    for line in range(8):
        if first + line < end:
            prefetch(ahead + (first + line) * LANES)


@inline
def fetch_words(ahead: Ints, num_words: int) -> Ints:
    """Ask for these words, up to 17 lines, and return the address after them. It may ask for a few lines more.

    The compiler would unroll a loop of variable length into more code than the product has.
    """
    prefetch(ahead)
    if num_words > LANES:
        _fetch_lines(ahead, 1, 3)
        if num_words > 3 * LANES:
            _fetch_lines(ahead, 3, 9)
            if num_words > 9 * LANES:
                _fetch_lines(ahead, 9, 17)
    return ahead + num_words
