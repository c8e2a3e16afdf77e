"""Dot products of bytes, four to a lane. They are exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir
from numba import types

from .primitive import I8, I16, call_llvm, primitive
from .target import FEATURES, IS_ARM, TILE_VECTORS
from .tiles import TileType, emit_addresses, emit_pack, emit_strided, emit_unpack
from .vectors import FLOATS, LANES, WORDS, emit_fma, emit_load, emit_splat, emit_store, words

_HAS_VNNI = bool({"avx512vnni", "avxvnni"} & FEATURES)

INT8_BIAS = 128 if _HAS_VNNI else 0
"""What must be added to signed weights before `add_dots`, because VNNI takes them unsigned."""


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


def _emit_dot(builder: Any, *vectors: Any) -> Any:
    """Tiles hold floats, so integers pass through them as bit patterns."""
    dot, num_lanes = _choose_dot()
    operands = zip(*(_pieces(builder, builder.bitcast(vector, WORDS.ir), num_lanes) for vector in vectors), strict=True)
    return builder.bitcast(_joined(builder, [dot(builder, *pieces) for pieces in operands]), FLOATS.ir)


@primitive
def as_row(_: Any, low: Any, high: Any) -> Any:
    """A tile of one row with these bits. Where tiles are one vector wide, `high` is dropped, and never computed."""

    def emit(builder: Any, *vectors: Any) -> Any:
        return emit_pack(builder, [builder.bitcast(vector, FLOATS.ir) for vector in vectors[:TILE_VECTORS]])

    return TileType(1)(low, high), emit


@primitive
def splat_rows(_: Any, like: Any, column: Any, stride: Any) -> Any:
    """A tile whose row i holds the bits of `column[i * stride]` in every lane."""

    def emit(builder: Any, _: Any, address: Any, stride: Any) -> Any:
        rows = [emit_splat(builder, builder.load(at)) for at in emit_strided(builder, address, stride, like.num_rows)]
        return emit_pack(builder, [row for row in rows for _ in range(TILE_VECTORS)])

    return like(like, column, types.int64), emit


@primitive
def add_dots(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """Add to the integer `tile[i, j]` the dot product of the four bytes in `column[i * stride]` and in `row[j]`.

    The column's are from -127 to 127. The row's are that plus INT8_BIAS, or from 0 to 15.
    """

    def emit(builder: Any, sums: Any, address: Any, stride: Any, row: Any) -> Any:
        old, new = iter(emit_unpack(builder, sums)), []
        for at in emit_strided(builder, address, stride, tile.num_rows):
            inputs = emit_splat(builder, builder.load(at))
            new += [_emit_dot(builder, next(old), weights, inputs) for weights in emit_unpack(builder, row)]
        return emit_pack(builder, new)

    return tile(tile, column, types.int64, TileType(1)), emit


@primitive
def add_scaled(_: Any, sums: Any, sums_stride: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """In memory, `sums[i, j] = fma(integer tile[i, j], row[j] * column[i * stride], sums[i, j])`."""

    def emit(builder: Any, target: Any, target_stride: Any, dots: Any, address: Any, stride: Any, row: Any) -> None:
        cells = zip(emit_addresses(builder, tile, target, target_stride), emit_unpack(builder, dots), strict=True)
        for at in emit_strided(builder, address, stride, tile.num_rows):
            factor = emit_splat(builder, builder.load(at))
            for scales, (cell, dot) in zip(emit_unpack(builder, row), cells, strict=False):
                value = builder.sitofp(builder.bitcast(dot, WORDS.ir), FLOATS.ir)
                emit_store(
                    builder, cell, emit_fma(builder, value, builder.fmul(scales, factor), emit_load(builder, cell))
                )

    return types.none(sums, types.int64, tile, column, types.int64, TileType(1)), emit


@primitive
def load_words(_: Any, pointer: Any) -> Any:
    return WORDS(pointer), lambda builder, address: emit_load(builder, address, WORDS.ir)


@primitive
def store_words(_: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, WORDS), emit_store


@primitive
def store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """The low byte of each lane."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        emit_store(builder, address, builder.trunc(vector, ir.VectorType(I8, LANES)))

    return types.none(pointer, WORDS), emit
