"""A GPU's dot products of unsigned bytes of weights with signed bytes of inputs. They are exact."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..primitive import I32, primitive
from ..vectors import WORDS, emit_splat
from .lanes import emit_nvvm

_FOUR = types.UniTuple(WORDS, 4)


def _scalars(builder: Any, *vectors: Any) -> list[Any]:
    return [builder.extract_element(each, I32(0)) for each in vectors]


@primitive
def dp4a(_: Any, weights: Any, inputs: Any, total: Any) -> Any:
    """The total plus the dot product of a lane's four bytes."""

    def emit(builder: Any, *vectors: Any) -> Any:
        return emit_splat(builder, emit_nvvm(builder, "idp4a.u.s", I32, *_scalars(builder, *vectors)))

    return WORDS(WORDS, WORDS, WORDS), emit


@primitive
def mma(_: Any, weights: Any, inputs: Any, totals: Any) -> Any:
    """A whole warp adds the products of 16 outputs and 8 rows, over 16 inputs for each word of `inputs`.

    Thread `4 * g + t` of the warp gives, for each 16 inputs, their word t: that of the outputs g and g + 8 in
    `weights`, and that of the row g in `inputs`. Its totals are output g's for the rows 2t and 2t + 1, and then output
    g + 8's.
    """
    assert len(weights) == 2 * len(inputs)

    def emit(builder: Any, *tuples: Any) -> Any:
        operands = [vector for each in tuples for vector in cgutils.unpack_tuple(builder, each)]
        name, result_type = f"mma.m16n8k{16 * len(inputs)}.row.col.u8.s8", ir.LiteralStructType([I32] * 4)
        result = emit_nvvm(builder, name, result_type, *_scalars(builder, *operands))
        return cgutils.pack_array(builder, [emit_splat(builder, builder.extract_value(result, at)) for at in range(4)])

    return _FOUR(weights, inputs, _FOUR), emit
