"""Reads the small integers by which a GGUF type multiplies a block's factor, for each run of its weights."""

from collections.abc import Callable

from ..utils.weight_types import Multipliers
from .language.pointers import Ints
from .language.primitive import inline
from .language.shorts import load_shorts
from .language.vectors import LANES, Vec
from .layouts import Reader, word


def multipliers_reader(multipliers: Multipliers, word_at: Callable[[int], tuple[int, int]]) -> Reader:
    """`word_at` is that of the type's `Packing`."""
    start, encoding = multipliers
    shift, first = word_at(start + 2 if encoding == "iq4_xs" else start)
    field = int(encoding in ("k_minima", "high_nibbles"))

    @inline
    def byte_of_run(block: Ints, half: int, group: int, run: int) -> Vec:
        """From its high nibble on, if that is the field. Other bits lie above it."""
        return word(block + shift, half, first + (group >> 1)) >> ((group & 1) * 2 + run) * 8 + field * 4

    @inline
    def signed_byte(block: Ints, half: int, group: int, run: int) -> Vec:
        return ((byte_of_run(block, half, group, run) & 0xFF) ^ 0x80) - 0x80

    @inline
    def nibble(block: Ints, half: int, group: int, run: int) -> Vec:
        return byte_of_run(block, half, group, run) & 15

    @inline
    def of_q3_k(block: Ints, half: int, group: int, run: int) -> Vec:
        """Two words hold the low nibbles, runs 8 to 15 above runs 0 to 7. A third holds the high bits likewise."""
        byte = ((group & 1) * 2 + run) * 8
        low = word(block + shift, half, first + (group >> 1 & 1)) >> byte + (group & 4)
        high = word(block + shift, half, first + 2) >> byte + (group & 6)
        return ((low & 15) | ((high & 3) << 4)) - 32

    @inline
    def of_q4_k(block: Ints, half: int, group: int, run: int) -> Vec:
        """Three words hold those of the scales and the minima, the last four of each in two pieces."""
        bits = word(block + shift, half, first + field) >> (group & 3) * 8
        if group >= 4:
            bits = ((word(block + shift, half, first + 2) >> ((group & 3) * 8 + field * 4)) & 15) | ((bits >> 2) & 0x30)
        return bits & 63

    @inline
    def of_iq4_xs(block: Ints, half: int, group: int, run: int) -> Vec:
        """A word holds the low nibbles. The 16 high bits lie in the line after the scales'."""
        low = word(block + shift, half, first) >> group * 4
        high = load_shorts(block + (LANES + half * LANES // 2)) >> group * 2
        return ((low & 15) | ((high & 3) << 4)) - 32

    readers = {"int8": signed_byte, "low_nibbles": nibble, "high_nibbles": nibble, "q3_k": of_q3_k, "iq4_xs": of_iq4_xs}
    return readers.get(encoding, of_q4_k)
