"""The *elements* of a paged cache, as a GPU multiplies them: a float32, a float16, or a pair of an int8 cache's bytes.

Each primitive takes a pointer into the cache, whose type says which. Integers pass through floats as bit patterns.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ....utils.floats import FLOAT16, FLOAT32
from ..primitive import I16, I32, primitive
from ..vectors import FLOATS, WORDS, emit_fma, emit_load, vector_of
from .lanes import emit_nvvm


@primitive
def load_elements(_: Any, cache: Any) -> Any:
    """The bits of 16 elements. Nothing is computed from them yet, so the thread need not wait for them."""

    def emit(builder: Any, address: Any) -> Any:
        if cache.stored == FLOAT32:
            return emit_load(builder, address, WORDS.ir)
        return builder.zext(emit_load(builder, address, vector_of(I16)), WORDS.ir)

    return WORDS(cache), emit


@primitive
def put_elements(_: Any, cache: Any, target: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Each thread widens four loaded elements and stores them at its own pointer, which is aligned to 16 bytes."""

    def emit(builder: Any, _: Any, address: Any, *vectors: Any) -> None:
        four = ir.Constant(ir.VectorType(ir.FloatType(), 4), None)
        for index, vector in enumerate(vectors):
            bits = builder.extract_element(vector, I32(0))
            if cache.stored == FLOAT16:
                value = builder.fpext(builder.bitcast(builder.trunc(bits, I16), ir.HalfType()), ir.FloatType())
            else:
                value = builder.bitcast(bits, ir.FloatType())
            four = builder.insert_element(four, value, I32(index))
        builder.store(four, builder.bitcast(address, four.type.as_pointer()), align=16)

    return types.none(cache, target, WORDS, WORDS, WORDS, WORDS), emit


@primitive
def add_link(_: Any, cache: Any, factor: Any, element: Any, total: Any) -> Any:
    """One more link of a chain: `fma`, or the exact dot product of two 16-bit integers and two bytes."""

    def emit_dot(builder: Any, *vectors: Any) -> Any:
        factor, element, total = (builder.bitcast(each, I32) for each in vectors)
        takes_high_bytes = ir.IntType(1)(0)
        return builder.bitcast(
            emit_nvvm(builder, "idp2a.s.s", I32, factor, element, takes_high_bytes, total), FLOATS.ir
        )

    emit = emit_dot if cache.stored == np.int8 else emit_fma
    return FLOATS(cache, FLOATS, FLOATS, FLOATS), lambda builder, _, *vectors: emit(builder, *vectors)
