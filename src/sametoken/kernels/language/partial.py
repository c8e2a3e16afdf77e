"""Loads and stores of some lanes of a vector, where a row ends. A GPU touches no memory for the other lanes."""

from typing import Any

from numba import types
from numba.core import cgutils

from ..constants import LANES
from .cuda.lanes import emit_lane_index
from .primitive import I32, I64, primitive
from .targets import on_gpu
from .vectors import FLOATS, emit_load, emit_private_store


@primitive
def load_where(_: Any, pointer: Any, mask: Any, padding: Any) -> Any:
    """The mask's true lanes, and `padding` in the others. A CPU reads all 16."""

    def emit(builder: Any, address: Any, mask: Any, padding: Any) -> Any:
        if not on_gpu():
            return builder.select(mask, emit_load(builder, address), padding)
        skipped = builder.block
        with builder.if_then(builder.extract_element(mask, I32(0))):
            values, loaded = emit_load(builder, address), builder.block
        result = builder.phi(FLOATS.ir)
        result.add_incoming(padding, skipped)
        result.add_incoming(values, loaded)
        return result

    return FLOATS(pointer, mask, FLOATS), emit


def _emit_store_on_gpu(builder: Any, address: Any, vector: Any, count: Any) -> None:
    with builder.if_then(builder.icmp_signed("<", builder.zext(emit_lane_index(builder), I64), count)):
        emit_private_store(builder, address, vector)


@primitive
def store_first(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """A private store of the first `count` lanes alone, which may be any number."""

    def emit(builder: Any, address: Any, vector: Any, count: Any) -> None:
        if on_gpu():
            _emit_store_on_gpu(builder, address, vector, count)
            return
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
            with whole:
                emit_private_store(builder, address, vector)
            with partial, cgutils.for_range(builder, count) as loop:
                builder.store(builder.extract_element(vector, loop.index), builder.gep(address, [loop.index]))

    return types.none(pointer, vector, types.int64), emit


@primitive
def store_run(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """`store_first`, for a task that writes runs of floats in ascending order, up to the padding at a row's end.

    A CPU stores all 16 lanes, which is quicker, and its next run overwrites the excess.
    """

    def emit(builder: Any, address: Any, vector: Any, count: Any) -> None:
        if on_gpu():
            _emit_store_on_gpu(builder, address, vector, count)
        else:
            emit_private_store(builder, address, vector)

    return types.none(pointer, FLOATS, types.int64), emit
