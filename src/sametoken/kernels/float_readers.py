"""The `PairReader` of each type of weights that is widened to float32 in registers.

Floats lie as [panel][pair of inputs][half][32].

MXFP4 lies as [panel][group of 32 inputs]. A group is a line of 16 words with the scales, those of the panel's first
half in the lowest byte and the others in the next. Then come the codes, [step][output]: a word holds eight consecutive
inputs, the first in the lowest nibble. Widening it is exact.

FP8, and integers with indexed groups, lie as [panel][block]. A block is its scales, any zero points in 16 bits, and
then its codes as [byte of a row's block][output]. The side has PLACES words for each pair of inputs, which count bytes
from the start of a panel: where their codes are, and where the scales of each are. So one kernel serves any block size
and any groups. A weight is its code, less any zero point, times its scale, rounded to float32.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..utils.floats import BFLOAT16, FLOAT16, FLOAT32
from .constants import GROUP, LANES, PANEL
from .language.byte_codes import E4M3_DIVISOR, load_bytes, load_e4m3
from .language.nibbles import widen_e2m1
from .language.pointers import Ints, PointerType, Weights, as_floats
from .language.primitive import inline
from .language.shorts import load_shorts, load_weight_pair
from .language.vectors import Vec, from_bits, load, load_words, select, to_floats
from .readers import PairReader

Bytes = Annotated[Any, PointerType(np.uint8)]

MXFP4_SCALE_WORDS = LANES
MXFP4_GROUP_WORDS = MXFP4_SCALE_WORDS + 4 * PANEL
PLACES = 3
_SCALE_BYTES = 4 * PANEL


@inline
def _read_floats(panel: Weights, side: Ints, half: int, k: int) -> tuple[Vec, Vec]:
    return load_weight_pair(panel + (k * PANEL + half * 2 * LANES))


FLOAT_READERS = {dtype: PairReader(dtype.name, _read_floats, dtype) for dtype in (BFLOAT16, FLOAT16, FLOAT32)}


@inline
def e8m0_scale(exponent: Vec) -> Vec:
    return select(exponent == 255, math.nan, select(exponent == 0, 2.0**-127, from_bits(exponent << 23)))


@inline
def _read_mxfp4(panel: Ints, side: Ints, half: int, k: int) -> tuple[Vec, Vec]:
    group = panel + k // GROUP * MXFP4_GROUP_WORDS
    scale = e8m0_scale((load_words(group) >> half * 8) & 0xFF)
    codes = load_words(group + (MXFP4_SCALE_WORDS + k % GROUP // 8 * PANEL + half * LANES)) >> k % 8 * 4
    return widen_e2m1(codes) * scale, widen_e2m1(codes >> 4) * scale


MXFP4_READER = PairReader("widened_mxfp4", _read_mxfp4, np.dtype(np.int32))


class Widening(NamedTuple):
    """`read_places(panel, places, column)` reads the pair whose words of the side are at `places`."""

    reader: PairReader
    bits: int
    read_places: Callable[[Bytes, Ints, int], tuple[Vec, Vec]]


@inline
def _fp8_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    codes = panel + (places[0] + column)
    scales = load(as_floats(panel + places[1]) + column) * E4M3_DIVISOR
    return load_e4m3(codes) * scales, load_e4m3(codes + PANEL) * scales


@inline
def _integer_weights(codes: Vec, factors: Bytes, column: int) -> Vec:
    return to_floats(codes - load_shorts(factors + (_SCALE_BYTES + 2 * column))) * load(as_floats(factors) + column)


@inline
def _int4_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    both = load_bytes(panel + (places[0] + column))
    even = _integer_weights(both & 15, panel + places[1], column)
    return even, _integer_weights(both >> 4, panel + places[2], column)


@inline
def _int8_pair(panel: Bytes, places: Ints, column: int) -> tuple[Vec, Vec]:
    codes = panel + (places[0] + column)
    even = _integer_weights(load_bytes(codes), panel + places[1], column)
    return even, _integer_weights(load_bytes(codes + PANEL), panel + places[2], column)


def _widening(name: str, bits: int, read_places: Callable[[Bytes, Ints, int], tuple[Vec, Vec]]) -> Widening:
    @inline
    def read(panel: Bytes, side: Ints, half: int, k: int) -> tuple[Vec, Vec]:
        return read_places(panel, side + k // 2 * PLACES, half * LANES)

    return Widening(PairReader(name, read, np.dtype(np.uint8)), bits, read_places)


WIDENINGS = {
    ("fp8", 8): _widening("fp8", 8, _fp8_pair),
    ("indexed", 4): _widening("indexed_int4", 4, _int4_pair),
    ("indexed", 8): _widening("indexed_int8", 8, _int8_pair),
}
"""By a type's form and bits."""
