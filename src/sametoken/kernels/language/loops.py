"""Loops that a GPU runs otherwise than a CPU, to the same result. On a CPU, each is a plain `range`."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import RequireLiteralValue

from .cuda.lanes import emit_share
from .instructions import UnrolledRange
from .primitive import I64, inline, primitive
from .targets import on_gpu


@primitive
def _share(_: Any) -> Any:
    def emit(builder: Any) -> Any:
        values = [builder.zext(each, I64) for each in emit_share(builder)] if on_gpu() else [I64(0), I64(1)]
        return cgutils.pack_array(builder, values)

    return types.UniTuple(types.int64, 2)(), emit


@inline
def prange(start: int, stop: int, step: int) -> range:
    """A range whose iterations are independent. On a GPU, several lane groups run the task, and each takes some.

    So a kernel that has one must write nothing but its scratch outside of it. Only one may be open at a time.
    """
    index, count = _share()
    return range(start + index * step, stop, count * step)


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
