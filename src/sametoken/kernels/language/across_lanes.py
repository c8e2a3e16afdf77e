"""Operations that read other lanes. On a GPU they are shuffles and votes, which all 16 lanes must reach."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.errors import RequireLiteralValue

from ..constants import LANES
from .cuda.lanes import emit_any, emit_lane_index, emit_shuffle
from .primitive import I32, I64, call_llvm, primitive
from .targets import on_gpu
from .vectors import FLOATS, MASK, emit_splat, words


def _emit_only_lane(builder: Any, vector: Any) -> Any:
    return builder.extract_element(vector, I32(0))


@primitive
def any_lane(_: Any, mask: Any) -> Any:
    def emit(builder: Any, mask: Any) -> Any:
        if on_gpu():
            return emit_any(builder, _emit_only_lane(builder, mask))
        return call_llvm(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), mask)

    return types.boolean(MASK), emit


@primitive
def lane(_: Any, vector: Any, index: Any) -> Any:
    def emit(builder: Any, vector: Any, index: Any) -> Any:
        if on_gpu():
            return emit_shuffle(builder, "idx", _emit_only_lane(builder, vector), builder.trunc(index, I32))
        return builder.extract_element(vector, index)

    return vector.lane(vector, types.int64), emit


@primitive
def swap_lanes(_: Any, vector: Any, distance: Any) -> Any:
    """Lane i gets lane `i ^ distance`. The distance is a literal."""
    if not isinstance(distance, types.IntegerLiteral):
        raise RequireLiteralValue(distance)
    bits = distance.literal_value

    def emit(builder: Any, vector: Any, _: Any) -> Any:
        if on_gpu():
            return emit_splat(builder, emit_shuffle(builder, "bfly", _emit_only_lane(builder, vector), I32(bits)))
        return builder.shuffle_vector(vector, vector, words([index ^ bits for index in range(LANES)]))

    return vector(vector, distance), emit


def _emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    if on_gpu():  # each lane takes the lower one's value first, so that all end with the same bits
        value = _emit_only_lane(builder, vector)
        for distance in (8, 4, 2, 1):
            other = emit_shuffle(builder, "bfly", value, I32(distance))
            is_low = builder.icmp_unsigned("==", builder.and_(emit_lane_index(builder), I32(distance)), I32(0))
            value = combine(builder.select(is_low, value, other), builder.select(is_low, other, value))
        return value
    width = LANES
    while width > 1:
        width //= 2
        low = builder.shuffle_vector(vector, vector, words(list(range(width))))
        high = builder.shuffle_vector(vector, vector, words(list(range(width, 2 * width))))
        vector = combine(low, high)
    return builder.extract_element(vector, I64(0))


@primitive
def lane_sum(_: Any, vector: Any) -> Any:
    """The sum of the lanes in a fixed tree: the upper half is added to the lower half until one lane is left."""
    return types.float32(FLOATS), lambda builder, vector: _emit_fold(builder, vector, builder.fadd)


@primitive
def lane_max(_: Any, vector: Any) -> Any:
    """The largest lane of a vector that holds no NaN."""

    def emit(builder: Any, vector: Any) -> Any:
        return _emit_fold(builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))

    return types.float32(FLOATS), emit
