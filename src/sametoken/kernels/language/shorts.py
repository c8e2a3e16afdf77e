"""Vectors that lie in memory as 16-bit values, and vectors gathered from bytes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...utils.floats import BFLOAT16, FLOAT16
from .cpu.target import HAS_FLOAT16
from .primitive import I8, I16, I32, I64, primitive
from .targets import on_gpu
from .vectors import FLOATS, LANES, WORDS, emit_load, emit_store, emit_strided, vector_of, words


def emit_widen_float16(builder: Any, address: Any) -> Any:
    return emit_float16_of(builder, emit_load(builder, address, vector_of(I16)))


def emit_float16_of(builder: Any, shorts: Any) -> Any:
    if HAS_FLOAT16 or on_gpu():
        return builder.fpext(builder.bitcast(shorts, vector_of(ir.HalfType())), FLOATS.ir)
    bits = builder.zext(shorts, WORDS.ir)
    magnitude = builder.shl(builder.and_(bits, words(0x7FFF)), words(13))
    # The product moves the exponent's bias from 15 to 127, and is exact for subnormals too.
    scaled = builder.fmul(builder.bitcast(magnitude, FLOATS.ir), ir.Constant(FLOATS.ir, [2.0**112] * LANES))
    is_finite = builder.icmp_signed("<", magnitude, words(0x7C00 << 13))
    widened = builder.select(is_finite, builder.bitcast(scaled, WORDS.ir), builder.or_(magnitude, words(0x7F800000)))
    sign = builder.shl(builder.and_(bits, words(0x8000)), words(16))
    return builder.bitcast(builder.or_(widened, sign), FLOATS.ir)


def emit_split_pair(builder: Any, both: Any) -> list[Any]:
    halves = builder.shl(both, words(16)), builder.and_(both, words(-0x10000))
    return [builder.bitcast(half, FLOATS.ir) for half in halves]


def emit_weight_pair(builder: Any, stored: Any, address: Any) -> list[Any]:
    """16 outputs' weights for an even input and the next.

    They lie as 16 and 16, but interleaved in bfloat16, where a shift widens the even ones and a mask the odd.
    """
    if stored == BFLOAT16:
        return emit_split_pair(builder, emit_load(builder, address, WORDS.ir))
    widen = emit_widen_float16 if stored == FLOAT16 else emit_load
    return [widen(builder, at) for at in emit_strided(builder, address, I64(LANES), 2)]


@primitive
def load_weight_pair(_: Any, pointer: Any) -> Any:
    """Two vectors: 16 outputs' packed weights for an even input and the next."""

    def emit(builder: Any, address: Any) -> Any:
        return cgutils.pack_array(builder, emit_weight_pair(builder, pointer.stored, address))

    return types.UniTuple(FLOATS, 2)(pointer), emit


@primitive
def load_float16(_: Any, pointer: Any) -> Any:
    return FLOATS(pointer), emit_widen_float16


@primitive
def float16_of(_: Any, bits: Any) -> Any:
    """The value of the low half of each lane."""
    return FLOATS(WORDS), lambda builder, bits: emit_float16_of(builder, builder.trunc(bits, vector_of(I16)))


@primitive
def load_shorts(_: Any, pointer: Any) -> Any:
    """Unsigned."""
    return WORDS(pointer), lambda builder, address: builder.zext(emit_load(builder, address, vector_of(I16)), WORDS.ir)


@primitive
def store_shorts(_: Any, pointer: Any, vector: Any) -> Any:
    """The low half of each lane."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        emit_store(builder, address, builder.trunc(vector, vector_of(I16)))

    return types.none(pointer, WORDS), emit


@primitive
def gather_words(_: Any, address: Any, stride: Any) -> Any:
    """Lane i gets the word at the byte `address + i * stride`, which need not be aligned."""

    def emit(builder: Any, address: Any, stride: Any) -> Any:
        vector = ir.Constant(WORDS.ir, None)
        for index, at in enumerate(emit_strided(builder, builder.inttoptr(address, I8.as_pointer()), stride, LANES)):
            word = builder.load(builder.bitcast(at, I32.as_pointer()), align=1)
            vector = builder.insert_element(vector, word, I32(index))
        return vector

    return WORDS(types.int64, types.int64), emit
