"""Moves rows of float weights into the layout of `matmul`."""

from ..constants import PANEL
from ..language.compiler import Kernel
from ..language.cpu.transpose import transpose_words
from ..language.pointers import Address, Ints
from ..language.primitive import inline
from ..language.shorts import store_shorts
from ..language.vectors import LANES, load_words, store_words

SCRATCH_FLOATS = LANES * LANES
AS_PAIRS, AS_SHORTS, AS_WORDS = range(3)
"""The forms of bfloat16, float16 and float32."""


@inline
def lay_out(source: int, row_bytes: int, num_words: int, form: int, target: Ints, scratch: Ints) -> None:
    """Takes `num_words` of each of a panel's rows. It reads whole vectors."""
    for half in range(2):
        for first in range(0, num_words, LANES):
            transpose_words(source + half * LANES * row_bytes + 4 * first, row_bytes, scratch)
            for word in range(first, min(first + LANES, num_words)):
                column, at = load_words(scratch + (word - first) * LANES), target + (word * PANEL + half * LANES)
                if form == AS_SHORTS:
                    store_shorts(at, column)
                    store_shorts(at + LANES // 2, column >> 16)
                else:
                    store_words(at + (half - word % 2) * LANES * (form == AS_WORDS), column)


@Kernel
def pack_floats(
    start: int,
    stop: int,
    part: int,
    scratch: Ints,
    source: Address,
    row_bytes: int,
    target: Ints,
    num_words: int,
    form: int,
) -> None:
    """Items are panels."""
    for panel in range(start, stop):
        lay_out(
            source + panel * PANEL * row_bytes, row_bytes, num_words, form, target + panel * PANEL * num_words, scratch
        )
