"""Dot products of 16-bit integers, two to a lane. They are exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir
from numba import types

from ..primitive import I8, I16, I32, call_llvm, primitive
from ..vectors import FLOATS, LANES, WORDS, emit_load, emit_splat, emit_strided, words
from .integers import emit_joined, emit_pieces
from .target import FEATURES, IS_ARM, TILE_VECTORS
from .tiles import TileType, emit_pack, emit_unpack

_NUM_LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
_HAS_VNNI = ("avx512vnni" if _NUM_LANES == 16 else "avxvnni") in FEATURES


def _dot(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    if _HAS_VNNI:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpwssd.{32 * _NUM_LANES}", sums.type, sums, a, b)
    a, b = (builder.bitcast(each, ir.VectorType(I16, 2 * _NUM_LANES)) for each in (a, b))
    if _NUM_LANES > 4:
        name = "llvm.x86.avx512.pmaddw.d.512" if _NUM_LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, call_llvm(builder, name, sums.type, a, b))
    if IS_ARM:  # NEON has no product of pairs, but it multiplies, widens and adds in one instruction
        for first in (0, 1):
            halves = (builder.shuffle_vector(each, each, words(list(range(first, 8, 2)))) for each in (a, b))
            sums = builder.add(sums, call_llvm(builder, "llvm.aarch64.neon.smull.v4i32", sums.type, *halves))
        return sums
    products = builder.mul(*(builder.sext(each, ir.VectorType(I32, 2 * _NUM_LANES)) for each in (a, b)))
    even, odd = (
        builder.shuffle_vector(products, products, words([first, first + 2, first + 4, first + 6])) for first in (0, 1)
    )
    return builder.add(sums, builder.add(even, odd))


@primitive
def load_byte_pairs(_: Any, pointer: Any, stride: Any) -> Any:
    """A tile of one row, from runs of 32 signed bytes that are `stride` apart. Each lane gets two, in 16 bits."""

    def emit(builder: Any, address: Any, stride: Any) -> Any:
        runs = [
            emit_load(builder, at, ir.VectorType(I8, 2 * LANES))
            for at in emit_strided(builder, address, stride, TILE_VECTORS)
        ]
        widened = [builder.sext(run, ir.VectorType(I16, 2 * LANES)) for run in runs]
        return emit_pack(builder, [builder.bitcast(each, FLOATS.ir) for each in widened])

    return TileType(1)(pointer, types.int64), emit


@primitive
def add_pair_dots(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """Add to the integer `tile[i, j]` the dot product of the signed pairs in `column[i * stride]` and in `row[j]`."""

    def dot(builder: Any, *vectors: Any) -> Any:
        pieces = (emit_pieces(builder, builder.bitcast(vector, WORDS.ir), _NUM_LANES) for vector in vectors)
        sums = [_dot(builder, *operands) for operands in zip(*pieces, strict=True)]
        return builder.bitcast(emit_joined(builder, sums), FLOATS.ir)

    def emit(builder: Any, sums: Any, address: Any, stride: Any, row: Any) -> Any:
        old, new = iter(emit_unpack(builder, sums)), []
        for at in emit_strided(builder, address, stride, tile.num_rows):
            pair = emit_splat(builder, builder.load(at))
            new += [dot(builder, next(old), pair, vector) for vector in emit_unpack(builder, row)]
        return emit_pack(builder, new)

    return tile(tile, column, types.int64, TileType(1)), emit
