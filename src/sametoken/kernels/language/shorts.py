"""Vectors that lie in memory as 16-bit values, and vectors gathered from bytes."""

from typing import Any

from llvmlite import ir
from numba import types

from .primitive import I8, I16, I32, primitive
from .tiles import emit_float16_of, emit_strided, emit_widen_float16
from .vectors import FLOATS, LANES, WORDS, emit_load, emit_store, vector_of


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
