"""Dot products of bytes, four to a lane. They are exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir
from numba import types

from .primitive import I8, I16, I32, call_llvm, primitive
from .target import FEATURES, IS_ARM
from .vectors import LANES, WORDS, emit_load, emit_splat, emit_store, words

_HAS_VNNI = bool({"avx512vnni", "avxvnni"} & FEATURES)

INT8_BIAS = 128 if _HAS_VNNI else 0
"""What must be added to signed weights before `add_dot`, because VNNI takes them unsigned."""


def _pieces(builder: Any, vector: Any, num_lanes: int) -> list[Any]:
    runs = (list(range(first, first + num_lanes)) for first in range(0, LANES, num_lanes))
    return [builder.shuffle_vector(vector, vector, words(run)) for run in runs]


def _joined(builder: Any, pieces: list[Any]) -> Any:
    while len(pieces) > 1:
        both = words(list(range(2 * pieces[0].type.count)))
        pieces = [builder.shuffle_vector(a, b, both) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _as_bytes(builder: Any, vector: Any) -> Any:
    return builder.bitcast(vector, ir.VectorType(I8, 4 * vector.type.count))


def _dot_vnni(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    return call_llvm(builder, name, sums.type, sums, weights, inputs)


def _dot_avx2(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """One operand must be unsigned, so the inputs' signs move to the weights. Two products cannot overflow 16 bits."""
    weights, inputs, shorts = _as_bytes(builder, weights), _as_bytes(builder, inputs), ir.VectorType(I16, 16)
    signed = call_llvm(builder, "llvm.x86.avx2.psign.b", weights.type, weights, inputs)
    magnitudes = call_llvm(builder, "llvm.x86.avx2.psign.b", inputs.type, inputs, inputs)
    pairs = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, magnitudes, signed)
    return builder.add(
        sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, ir.Constant(shorts, [1] * 16))
    )


def _dot_arm(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    operands = (_as_bytes(builder, weights), _as_bytes(builder, inputs))
    return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)


def _dot_portable(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    for shift in (0, 8, 16, 24):
        a, b = (builder.ashr(builder.shl(each, words(shift)), words(24)) for each in (weights, inputs))
        sums = builder.add(sums, builder.mul(a, b))
    return sums


def _choose_dot() -> tuple[Any, int]:
    """The instruction, and the lanes that it covers."""
    if _HAS_VNNI:
        return _dot_vnni, 16 if "avx512vnni" in FEATURES else 8
    if "avx2" in FEATURES:
        return _dot_avx2, 8
    return (_dot_arm, 4) if IS_ARM and "dotprod" in FEATURES else (_dot_portable, LANES)


@primitive
def add_dot(_: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """Add to each lane the dot product of its four weights with its four inputs.

    Inputs are from -127 to 127. Weights are that plus INT8_BIAS, or from 0 to 15.
    """
    dot, num_lanes = _choose_dot()

    def emit(builder: Any, *vectors: Any) -> Any:
        operands = zip(*(_pieces(builder, vector, num_lanes) for vector in vectors), strict=True)
        return _joined(builder, [dot(builder, *pieces) for pieces in operands])

    return WORDS(WORDS, WORDS, WORDS), emit


@primitive
def load_words(_: Any, pointer: Any) -> Any:
    return WORDS(pointer), lambda builder, address: emit_load(builder, address, WORDS.ir)


@primitive
def splat_word(_: Any, pointer: Any) -> Any:
    """The 32 bits at a pointer of any type, in every lane."""

    def emit(builder: Any, address: Any) -> Any:
        return emit_splat(builder, builder.load(builder.bitcast(address, I32.as_pointer()), align=4))

    return WORDS(pointer), emit


@primitive
def store_words(_: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, WORDS), emit_store


@primitive
def store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """The low byte of each lane."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        emit_store(builder, address, builder.trunc(vector, ir.VectorType(I8, LANES)))

    return types.none(pointer, WORDS), emit
