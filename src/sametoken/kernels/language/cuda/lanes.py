"""The instructions by which 16 threads, half of a warp, act as the lanes of a vector.

A block's shape is (16, Y, Z), so a thread's x is its lane. The other half of its warp may be anywhere else in the code.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ...constants import LANES
from ..targets import on_gpu

_I1, _I32 = ir.IntType(1), ir.IntType(32)
_WITHIN_16_LANES = (32 - LANES) << 8 | 31  # a shuffle's segment mask and its clamp


def emit_nvvm(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.nvvm.{name}"), values)


def emit_register(builder: Any, name: str) -> Any:
    """A special register, such as "tid.x"."""
    return emit_nvvm(builder, f"read.ptx.sreg.{name}", _I32)


def emit_lane_index(builder: Any) -> Any:
    return builder.and_(emit_register(builder, "tid.x"), _I32(LANES - 1))  # the mask tells LLVM its range


def emit_member_mask(builder: Any) -> Any:
    return builder.shl(_I32(2**LANES - 1), builder.and_(emit_register(builder, "laneid"), _I32(LANES)))


def emit_shuffle(builder: Any, mode: str, value: Any, other: Any) -> Any:
    """A 32-bit scalar from the lane `other` ("idx"), or from the lane whose index differs by those bits ("bfly")."""
    operands = (emit_member_mask(builder), builder.bitcast(value, _I32), other, _I32(_WITHIN_16_LANES))
    return builder.bitcast(emit_nvvm(builder, f"shfl.sync.{mode}.i32", _I32, *operands), value.type)


def emit_any(builder: Any, truth: Any) -> Any:
    return emit_nvvm(builder, "vote.any.sync", _I1, emit_member_mask(builder), truth)


def emit_lane_barrier(builder: Any) -> None:
    emit_nvvm(builder, "bar.warp.sync", ir.VoidType(), emit_member_mask(builder))


def emit_block_barrier(builder: Any) -> None:
    emit_nvvm(builder, "barrier.cta.sync.aligned.all", ir.VoidType(), _I32(0))


def emit_share(builder: Any) -> tuple[Any, Any]:
    """This lane group's index among those that run one task, and their number. They lie along y."""
    block, size = emit_register(builder, "ctaid.y"), emit_register(builder, "ntid.y")
    index = builder.add(builder.mul(block, size), emit_register(builder, "tid.y"))
    return index, builder.mul(emit_register(builder, "nctaid.y"), size)


@contextlib.contextmanager
def in_program_order(builder: Any) -> Iterator[None]:
    """Around a store. On a GPU, every lane has then done its earlier reads before it, and sees it afterwards."""
    if on_gpu():
        emit_lane_barrier(builder)
    yield
    if on_gpu():
        emit_lane_barrier(builder)
