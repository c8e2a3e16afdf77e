"""Dot products of bytes, four to a lane. They are exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir
from numba import types

from ..primitive import I8, I16, call_llvm, primitive
from ..vectors import FLOATS, LANES, WORDS, emit_fma, emit_splat, emit_strided, words
from .target import FEATURES, IS_ARM, IS_X86
from .tiles import WIDE_ROW, TileType, emit_pack, emit_unpack

_HAS_VNNI = bool({"avx512vnni", "avxvnni"} & FEATURES)
_HAS_ARM_DOT = IS_ARM and "dotprod" in FEATURES
_SHORTS = ir.VectorType(I16, 16)

HAS_SHORT_SUMS = "avx2" in FEATURES and not _HAS_VNNI
"""Whether `add_dots` keeps two wrapping 16-bit sums in a lane, one for each pair of bytes, in place of one sum."""

DOT_BIAS = 128 if _HAS_ARM_DOT else 0
"""What `add_dots` takes off each unsigned byte, where the instruction wants signed ones."""

WIDE_DOT_BIAS = 128 if HAS_SHORT_SUMS else DOT_BIAS
"""The same for `add_wide_dots`."""


def emit_pieces(builder: Any, vector: Any, num_lanes: int) -> list[Any]:
    runs = (list(range(first, first + num_lanes)) for first in range(0, LANES, num_lanes))
    return [builder.shuffle_vector(vector, vector, words(run)) for run in runs]


def emit_joined(builder: Any, pieces: list[Any]) -> Any:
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
    operands = (_as_bytes(builder, weights), _as_bytes(builder, inputs))
    pairs = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *operands)
    return builder.bitcast(builder.add(builder.bitcast(sums, _SHORTS), pairs), sums.type)


def _wide_dot_avx2(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    """With the weights' signs moved to the inputs, no pair of products saturates."""
    signed = builder.xor(_as_bytes(builder, weights), ir.Constant(ir.VectorType(I8, 32), [-128] * 32))
    magnitudes = call_llvm(builder, "llvm.abs.v32i8", signed.type, signed, ir.IntType(1)(0))
    inputs = call_llvm(builder, "llvm.x86.avx2.psign.b", signed.type, _as_bytes(builder, inputs), signed)
    pairs = call_llvm(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, magnitudes, inputs)
    ones = ir.Constant(_SHORTS, [1] * 16)
    return builder.add(sums, call_llvm(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, ones))


def _dot_arm(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    signed = builder.xor(_as_bytes(builder, weights), ir.Constant(ir.VectorType(I8, 16), [-128] * 16))
    return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, signed, _as_bytes(builder, inputs))


def _dot_portable(builder: Any, sums: Any, weights: Any, inputs: Any) -> Any:
    for shift in (0, 8, 16, 24):
        a, b = (builder.shl(each, words(shift)) for each in (weights, inputs))
        sums = builder.add(sums, builder.mul(builder.lshr(a, words(24)), builder.ashr(b, words(24))))
    return sums


def _choose_dot(is_wide: bool) -> tuple[Any, int]:
    """The instruction, and the lanes that it covers."""
    if _HAS_VNNI:
        return _dot_vnni, 16 if "avx512vnni" in FEATURES else 8
    if HAS_SHORT_SUMS:
        return _wide_dot_avx2 if is_wide else _dot_avx2, 8
    return (_dot_arm, 4) if _HAS_ARM_DOT else (_dot_portable, LANES)


def _emit_dot(builder: Any, is_wide: bool, *vectors: Any) -> Any:
    """Tiles hold floats, so integers pass through them as bit patterns."""
    dot, num_lanes = _choose_dot(is_wide)
    operands = zip(
        *(emit_pieces(builder, builder.bitcast(vector, WORDS.ir), num_lanes) for vector in vectors), strict=True
    )
    return builder.bitcast(emit_joined(builder, [dot(builder, *pieces) for pieces in operands]), FLOATS.ir)


@primitive
def as_row(_: Any, low: Any, high: Any) -> Any:
    """A wide row with these bits."""

    def emit(builder: Any, *vectors: Any) -> Any:
        return emit_pack(builder, [builder.bitcast(vector, FLOATS.ir) for vector in vectors])

    return WIDE_ROW(low, high), emit


@primitive
def splat_rows(_: Any, like: Any, column: Any, stride: Any) -> Any:
    """A tile whose row i holds the bits of `column[i * stride]` in every lane."""

    def emit(builder: Any, _: Any, address: Any, stride: Any) -> Any:
        rows = [emit_splat(builder, builder.load(at)) for at in emit_strided(builder, address, stride, like.num_rows)]
        return emit_pack(builder, [row for row in rows for _ in range(like.num_vectors)])

    return like(like, column, types.int64), emit


def _dots_emitter(tile: TileType, is_wide: bool) -> Any:
    def emit(builder: Any, sums: Any, address: Any, stride: Any, row: Any) -> Any:
        old, new, vectors = iter(emit_unpack(builder, sums)), [], emit_unpack(builder, row)[: tile.num_vectors]
        for at in emit_strided(builder, address, stride, tile.num_rows):
            inputs = emit_splat(builder, builder.load(at))
            new += [_emit_dot(builder, is_wide, next(old), weights, inputs) for weights in vectors]
        return emit_pack(builder, new)

    return emit


@primitive
def add_dots(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """Add to the integer `tile[i, j]` the dot product of the four bytes in `column[i * stride]` and in `row[j]`.

    The row's are unsigned. The column's are signed, and neither pair of products may leave 16 bits.
    """
    return tile(tile, column, types.int64, row), _dots_emitter(tile, is_wide=False)


@primitive
def add_wide_dots(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """The same for any row and a column without -128, always in 32 bits."""
    return tile(tile, column, types.int64, row), _dots_emitter(tile, is_wide=True)


@primitive
def add_own_dots(_: Any, tile: Any, row: Any) -> Any:
    """The arithmetic of `add_dots` with no operand from memory: each vector is its own input."""

    def emit(builder: Any, sums: Any, row: Any) -> Any:
        weights = emit_unpack(builder, row)[0]
        return emit_pack(
            builder, [_emit_dot(builder, False, each, weights, each) for each in emit_unpack(builder, sums)]
        )

    return tile(tile, TileType(1)), emit


@primitive
def in_order(_: Any, tile: Any) -> Any:
    """The same tile. The compiler moves no arithmetic on it, and no read, across this point.

    In an unrolled chain of dot products it would otherwise do the reads first, and run out of registers.
    """
    num_lanes = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES or "avx2" in FEATURES else 4

    def emit(builder: Any, tile: Any) -> Any:
        if not (IS_X86 or IS_ARM):
            return tile
        vectors = []
        for vector in emit_unpack(builder, tile):
            pieces = emit_pieces(builder, builder.bitcast(vector, WORDS.ir), num_lanes)
            kind, constraints = ir.FunctionType(pieces[0].type, [pieces[0].type]), f"={'w' if IS_ARM else 'v'},0"
            kept = [builder.asm(kind, "", constraints + ",~{memory}", [piece], True) for piece in pieces]
            vectors.append(builder.bitcast(emit_joined(builder, kept), FLOATS.ir))
        return emit_pack(builder, vectors)

    return tile(tile), emit


@primitive
def total_dots(_: Any, first: Any, second: Any) -> Any:
    """The sum of two results of `add_dots`, in 32 bits."""

    def widened(builder: Any, vector: Any) -> Any:
        vector, ones = builder.bitcast(vector, WORDS.ir), ir.Constant(_SHORTS, [1] * 16)
        if not HAS_SHORT_SUMS:
            return vector
        halves = [(half.type, builder.bitcast(half, _SHORTS)) for half in emit_pieces(builder, vector, 8)]
        return emit_joined(builder, [call_llvm(builder, "llvm.x86.avx2.pmadd.wd", *half, ones) for half in halves])

    def emit(builder: Any, *tiles: Any) -> Any:
        pairs = zip(*(emit_unpack(builder, tile) for tile in tiles), strict=True)
        totals = [builder.add(widened(builder, a), widened(builder, b)) for a, b in pairs]
        return emit_pack(builder, [builder.bitcast(total, FLOATS.ir) for total in totals])

    return first(first, second), emit


@primitive
def scaled_sum(_: Any, sums: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """`fma(integer tile[i, j], row[j] * column[i * stride], sums[i, j])` for all i and j."""

    def emit(builder: Any, sums: Any, dots: Any, address: Any, stride: Any, row: Any) -> Any:
        cells, new = zip(emit_unpack(builder, sums), emit_unpack(builder, dots), strict=True), []
        for at in emit_strided(builder, address, stride, tile.num_rows):
            factor = emit_splat(builder, builder.load(at))
            for scales, (old, dot) in zip(emit_unpack(builder, row)[: tile.num_vectors], cells, strict=False):
                value = builder.sitofp(builder.bitcast(dot, WORDS.ir), FLOATS.ir)
                new.append(emit_fma(builder, value, builder.fmul(scales, factor), old))
        return emit_pack(builder, new)

    return tile(tile, tile, column, types.int64, row), emit
