"""Arm's int8 matrix instruction, which exactly multiplies 8 bytes of two rows by 8 bytes of two outputs.

Its register of results holds the upper row's two outputs, and then the lower row's. A *paired* vector is four such
registers: two rows of 8 outputs, interleaved two lanes at a time.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..primitive import I8, I32, I64, call_llvm, primitive
from ..vectors import LANES, WORDS, emit_load, words
from .integers import emit_joined, emit_pieces
from .target import FEATURES, IS_ARM

IS_TARGETED = IS_ARM and "i8mm" in FEATURES

_REGISTER_BYTES = ir.VectorType(I8, 16)


def _interleaved(width: int) -> list[int]:
    """The lanes of two vectors, taking `width` from each in turn."""
    return [side + first + lane for first in range(0, LANES, width) for side in (0, LANES) for lane in range(width)]


def _shuffler(order: list[int]) -> Any:
    """A primitive that takes two vectors, and returns two with their lanes in this order."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        halves = [builder.shuffle_vector(a, b, words(half)) for half in (order[:LANES], order[LANES:])]
        return cgutils.pack_array(builder, halves)

    def shuffle(_: Any, a: Any, b: Any) -> Any:
        return types.UniTuple(a, 2)(a, a), emit

    return primitive(shuffle)


pair_steps = _shuffler(_interleaved(1))
"""From 16 outputs' words of weights for two steps, the 8 bytes of each of the first 8 outputs, and of the last 8."""

pair_rows = _shuffler(_interleaved(2))
"""From two rows of 16 outputs, the paired vectors of the first 8 and of the last 8."""

unpair_rows = _shuffler([_interleaved(2).index(lane) for lane in range(2 * LANES)])


@primitive
def load_paired_inputs(_: Any, upper: Any, lower: Any) -> Any:
    """32 bytes of each of two rows, as four registers with 8 bytes of both."""

    def emit(builder: Any, *addresses: Any) -> Any:
        rows = [emit_load(builder, address, ir.VectorType(I64, 4)) for address in addresses]
        return builder.bitcast(builder.shuffle_vector(*rows, words([0, 4, 1, 5, 2, 6, 3, 7])), WORDS.ir)

    return WORDS(upper, lower), emit


def _emit_smmla(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    return call_llvm(builder, "llvm.aarch64.neon.smmla.v4i32.v16i8", sums.type, sums, inputs, weights)


@primitive
def add_paired_dots(_: Any, sums: Any, inputs: Any, index: Any, weights: Any) -> Any:
    """Add to a paired vector the products of register `index` of the inputs with 8 outputs' weights, all signed."""

    def emit(builder: Any, sums: Any, inputs: Any, index: Any, weights: Any) -> Any:
        longs, rows = builder.bitcast(inputs, ir.VectorType(I64, 8)), ir.Constant(ir.VectorType(I64, 2), None)
        for row in range(2):
            at = builder.add(builder.mul(index, I64(2)), I64(row))
            rows = builder.insert_element(rows, builder.extract_element(longs, at), I32(row))
        rows = builder.bitcast(rows, _REGISTER_BYTES)
        pieces = zip(emit_pieces(builder, sums, 4), emit_pieces(builder, weights, 4), strict=True)
        return emit_joined(
            builder, [_emit_smmla(builder, old, rows, builder.bitcast(own, _REGISTER_BYTES)) for old, own in pieces]
        )

    return WORDS(WORDS, WORDS, types.int64, WORDS), emit
