"""Loops whose loads overlap. A GPU's thread runs in order, so it must issue many loads before it uses the first.

A CPU looks ahead by itself, and takes one iteration at a time.
"""

from typing import Any

from numba import types

from ..constants import LANES
from .cuda.blocks import float_registers as float_registers
from .loops import unrolled, unrolled_by
from .primitive import I32, I64, inline, primitive
from .targets import on_gpu
from .vectors import FLOATS, emit_load, lane_numbers


@primitive
def burst_size(_: Any, count: Any) -> Any:
    """A *burst* is the iterations whose loads are issued together: `count` on a GPU, and one on a CPU."""
    return types.int64(types.int64), lambda builder, count: count if on_gpu() else I64(1)


@inline
def burst(count: int) -> range:
    """The indices within a burst. A loop that stores goes through them twice: to fill registers, and to use them."""
    return unrolled(range(burst_size(count)))


@primitive
def _whole_bursts(_: Any, width: Any, burst_floats: Any) -> Any:
    def emit(builder: Any, width: Any, size: Any) -> Any:
        return builder.and_(builder.add(width, builder.sub(size, I64(1))), builder.neg(size)) if on_gpu() else width

    return types.int64(types.int64, types.int64), emit


@inline
def vectors_in_bursts(count: int, width: int) -> range:
    """Where each vector of a row starts, for a loop that stores nothing. `count` is a literal power of two.

    It goes on to the end of the last burst, so the loop must read with `load_first`, and padding must change nothing.
    """
    return unrolled_by(count, range(0, _whole_bursts(width, count * LANES), LANES))


@primitive
def _load_where(_: Any, pointer: Any, mask: Any, padding: Any) -> Any:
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


@inline
def load_first(pointer: Any, count: int, padding: float) -> Any:
    """The first `count` lanes, and `padding` in the others. A GPU reads only those, and a CPU all 16."""
    return _load_where(pointer, lane_numbers() < count, padding)
