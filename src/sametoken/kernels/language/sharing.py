"""How a GPU shares a task among lane groups, and among the lanes of one group. A CPU's thread takes all of it."""

from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils

from ..constants import LANES
from .cuda.lanes import emit_lane_barrier, emit_lane_index, emit_share, emit_shuffle
from .primitive import I32, I64, inline, primitive
from .targets import on_gpu

Share: TypeAlias = Any
"""An index among those who divide some work, and their number."""

_SHARE = types.UniTuple(types.int64, 2)


@primitive
def quotient(_: Any, dividend: Any, divisor: Any) -> Any:
    """Of numbers from 0 to 2**32 - 1. A GPU takes far longer for `//`, which is signed and has 64 bits."""

    def emit(builder: Any, *values: Any) -> Any:
        return builder.zext(builder.udiv(*(builder.trunc(each, I32) for each in values)), I64)

    return types.int64(types.int64, types.int64), emit


@primitive
def _group_share(_: Any) -> Any:
    def emit(builder: Any) -> Any:
        values = [builder.zext(each, I64) for each in emit_share(builder)] if on_gpu() else [I64(0), I64(1)]
        return cgutils.pack_array(builder, values)

    return _SHARE(), emit


@inline
def group_share() -> Share:
    """This lane group's, among those that run the task. The rules of `prange` apply to any kernel that names it."""
    return _group_share()


@primitive
def lane_share(_: Any) -> Any:
    """This lane's, within its group. Scalars that depend on it differ from lane to lane.

    Code that only some lanes reach must not read across lanes, and writes only with `store_scalar` and `increment`.
    """

    def emit(builder: Any) -> Any:
        values = [builder.zext(emit_lane_index(builder), I64), I64(LANES)] if on_gpu() else [I64(0), I64(1)]
        return cgutils.pack_array(builder, values)

    return _SHARE(), emit


@inline
def shared_range(share: Share, start: int, stop: int, step: int) -> range:
    """The iterations are dealt out in turn."""
    index, count = share
    return range(start + index * step, stop, count * step)


@inline
def prange(start: int, stop: int, step: int) -> range:
    """A range whose iterations are independent. On a GPU, several lane groups run the task, and each takes some.

    So a kernel that has one must write nothing but its scratch outside of it. Only one may be open at a time.
    """
    return shared_range(group_share(), start, stop, step)


@inline
def shared_run(share: Share, length: int) -> tuple[int, int]:
    """The start and the end of a run of consecutive items, which may be empty."""
    index, count = share
    size = quotient(length + count - 1, count)
    return min(index * size, length), min((index + 1) * size, length)


@inline
def outer_prange(length: int) -> tuple[range, Share]:
    """A `prange` from 0, and a share for the loops within it, which divides them among the groups that are left."""
    index, count = group_share()
    if count == 1:
        return range(0, length, 1), (0, 1)
    num_outer = max(min(length, count), 1)
    num_inner = quotient(count, num_outer)
    outer = quotient(index, num_inner)
    return range(outer if outer < num_outer else length, length, num_outer), (index - outer * num_inner, num_inner)


@primitive
def store_scalar(_: Any, pointer: Any, value: Any) -> Any:
    """A lane's own value at its own pointer, with no barrier."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store(value, address)

    return types.none(pointer, pointer.element), emit


@primitive
def increment(_: Any, pointer: Any) -> Any:
    """Adds one to an integer, which other lanes may be incrementing too."""

    def emit(builder: Any, address: Any) -> None:
        if on_gpu():
            builder.atomic_rmw("add", address, I32(1), "monotonic")
        else:
            builder.store(builder.add(builder.load(address), I32(1)), address)

    assert pointer.element == types.int32
    return types.none(pointer), emit


@primitive
def sum_of_earlier_lanes(_: Any, value: Any) -> Any:
    """Of a 32-bit integer that each lane has for its `lane_share`."""

    def emit(builder: Any, value: Any) -> Any:
        if not on_gpu():
            return I64(0)
        total, earlier, lane = builder.trunc(value, I32), I32(0), emit_lane_index(builder)
        for distance in (1, 2, 4, 8):
            other = emit_shuffle(builder, "bfly", total, I32(distance))
            is_high = builder.icmp_unsigned("!=", builder.and_(lane, I32(distance)), I32(0))
            total, earlier = builder.add(total, other), builder.add(earlier, builder.select(is_high, other, I32(0)))
        return builder.zext(earlier, I64)

    return types.int64(types.int64), emit


@primitive
def sync_lanes(_: Any) -> Any:
    """After it, each lane sees what the others of its group have stored without a barrier."""
    return types.none(), lambda builder: emit_lane_barrier(builder) if on_gpu() else None


@primitive
def shared_lane(_: Any, vector: Any, index: Any) -> Any:
    """`lane` for an index that `lane_share` dealt out from 0, which is a GPU thread's own."""
    return vector.lane(vector, types.int64), lambda builder, values, at: builder.extract_element(
        values, I32(0) if on_gpu() else at
    )
