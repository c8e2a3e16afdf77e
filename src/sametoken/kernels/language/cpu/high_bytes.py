"""Joins bfloat16 weights from their two bytes. It is exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..primitive import I8, I32, call_llvm, primitive
from ..shorts import emit_split_pair
from ..vectors import LANES, WORDS, emit_load, emit_store, words
from .target import TILE_VECTORS
from .tiles import WIDE_ROW, emit_pack

_NUM_BYTES = 4 * LANES
_BYTES = ir.VectorType(I8, _NUM_BYTES)
# Where each weight's bytes lie. x86 interleaves the first 8 of every 16 bytes of a register, or the last 8. A narrow
# tile's weights lie in the first 32.
_PIECE = 32 * TILE_VECTORS
_ORDER = [
    at
    for piece in range(0, _NUM_BYTES, _PIECE)
    for last in (0, 8)
    for at in range(piece, piece + _PIECE)
    if at & 8 == last
]
_PLACES = _ORDER[: _NUM_BYTES // 2], _ORDER[_NUM_BYTES // 2 :]


def _emit_joined(builder: Any, low: Any, high: Any) -> list[Any]:
    low, high = (builder.bitcast(each, _BYTES) for each in (low, high))
    orders = ([at for place in places for at in (place, _NUM_BYTES + place)] for places in _PLACES)
    return [builder.bitcast(builder.shuffle_vector(low, high, words(order)), WORDS.ir) for order in orders]


@primitive
def join_bytes(_: Any, low: Any, high: Any) -> Any:
    """Two vectors of bfloat16 pairs, from a vector of their low bytes and one of their high bytes."""
    return types.UniTuple(WORDS, 2)(WORDS, WORDS), lambda builder, *both: cgutils.pack_array(
        builder, _emit_joined(builder, *both)
    )


@primitive
def split_bytes(_: Any, first: Any, second: Any) -> Any:
    """Undoes `join_bytes`."""

    def emit(builder: Any, *pairs: Any) -> Any:
        pairs = tuple(builder.bitcast(each, _BYTES) for each in pairs)
        orders = ([2 * _ORDER.index(place) + byte for place in range(_NUM_BYTES)] for byte in range(2))
        halves = [builder.bitcast(builder.shuffle_vector(*pairs, words(order)), WORDS.ir) for order in orders]
        return cgutils.pack_array(builder, halves)

    return types.UniTuple(WORDS, 2)(WORDS, WORDS), emit


@primitive
def as_weight_rows(_: Any, first: Any, second: Any) -> Any:
    """What `load_weight_rows` gives for these two vectors of bfloat16 pairs."""

    def emit(builder: Any, *both: Any) -> Any:
        pairs = [emit_split_pair(builder, each) for each in both]
        return cgutils.pack_array(builder, [emit_pack(builder, list(row)) for row in zip(*pairs, strict=True)])

    return types.UniTuple(WIDE_ROW, 2)(WORDS, WORDS), emit


@primitive
def load_twice(_: Any, pointer: Any) -> Any:
    """Half a vector, in both halves."""

    def emit(builder: Any, address: Any) -> Any:
        half = emit_load(builder, address, ir.VectorType(I32, LANES // 2))
        return builder.shuffle_vector(half, half, words(list(range(LANES // 2)) * 2))

    return WORDS(pointer), emit


@primitive
def store_nibbles(_: Any, pointer: Any, vector: Any) -> Any:
    """From a nibble in each byte: the first half's go to the low bits of 32 bytes, and the second's to the high."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        low, high = (builder.shuffle_vector(vector, vector, words(list(range(at, at + 8)))) for at in (0, 8))
        emit_store(builder, address, builder.or_(low, builder.shl(high, words([4] * 8))))

    return types.none(pointer, WORDS), emit


@primitive
def largest_bytes(_: Any, a: Any, b: Any) -> Any:
    """Unsigned."""

    def emit(builder: Any, *both: Any) -> Any:
        both = tuple(builder.bitcast(each, _BYTES) for each in both)
        return builder.bitcast(call_llvm(builder, f"llvm.umax.v{_NUM_BYTES}i8", _BYTES, *both), WORDS.ir)

    return WORDS(WORDS, WORDS), emit
