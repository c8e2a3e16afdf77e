"""Vectors that lie in memory as bytes. Widening is exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir

from .cpu.target import HAS_FLOAT16
from .primitive import I8, I16, primitive
from .targets import on_gpu
from .vectors import FLOATS, LANES, WORDS, emit_load, vector_of, words

E4M3_DIVISOR = 256.0


@primitive
def load_bytes(_: Any, pointer: Any) -> Any:
    """Unsigned."""
    return WORDS(pointer), lambda builder, address: builder.zext(emit_load(builder, address, vector_of(I8)), WORDS.ir)


@primitive
def load_e4m3(_: Any, pointer: Any) -> Any:
    """E4M3 floats that are not NaN, over E4M3_DIVISOR. That is their value when their bits are read as float16."""

    def emit(builder: Any, address: Any) -> Any:
        codes = emit_load(builder, address, vector_of(I8))
        if HAS_FLOAT16 or on_gpu():
            shifted = builder.shl(builder.sext(codes, vector_of(I16)), vector_of(I16)(7))
            halves = builder.and_(shifted, vector_of(I16)(~0x4000))  # without the sign's copy
            return builder.fpext(builder.bitcast(halves, vector_of(ir.HalfType())), FLOATS.ir)
        bits = builder.and_(builder.shl(builder.sext(codes, WORDS.ir), words(20)), words(~0x78000000))
        return builder.fmul(builder.bitcast(bits, FLOATS.ir), ir.Constant(FLOATS.ir, [2.0**112] * LANES))

    return FLOATS(pointer), emit
