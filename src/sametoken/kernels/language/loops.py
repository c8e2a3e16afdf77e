"""Loops that a GPU unrolls. Its threads run in order, so they must issue many loads before they use the first.

A CPU looks ahead by itself, so there each is a plain `range`.
"""

from typing import Any

from numba import types
from numba.core.errors import RequireLiteralValue

from ..constants import LANES
from .instructions import UnrolledRange
from .primitive import I64, inline, primitive
from .targets import on_gpu


@primitive
def unrolled(_: Any, values: Any) -> Any:
    """A range with constant bounds, which a GPU unrolls whole, so that what it indexes can stay in registers."""
    return UnrolledRange(0)(values), lambda builder, values: values


@primitive
def unrolled_by(_: Any, count: Any, values: Any) -> Any:
    """A range that a GPU unrolls `count` times, which is a literal, so that as many iterations' loads overlap."""
    if not isinstance(count, types.IntegerLiteral):
        raise RequireLiteralValue(count)
    return UnrolledRange(count.literal_value)(count, values), lambda builder, _, values: values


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

    It goes on to the end of the last burst, so the loop must read with `load_or`, and padding must change nothing.
    """
    return unrolled_by(count, range(0, _whole_bursts(width, count * LANES), LANES))
