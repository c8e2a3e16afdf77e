"""What threads need in native code: atomic integers, waiting, calls by address and the floating-point mode."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..primitive import I8, I32, I64, call_llvm, primitive
from .target import IS_ARM, IS_X86

YIELD_SYMBOL = "sametoken_yield"
ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [I64] * 5)
"""Every kernel's native entry: start, stop, part, the address of its scratch and the address of its arguments."""

_X86_DEFAULT_MODE = 0x1F80  # round to nearest, keep subnormals, trap nothing; on Arm that is 0


@primitive
def atomic_read(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda builder, address: builder.load_atomic(address, "acquire", 8)


@primitive
def atomic_write(_: Any, pointer: Any, value: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        builder.store_atomic(value, address, "release", 8)

    return types.none(pointer, types.int64), emit


@primitive
def atomic_add(_: Any, pointer: Any, value: Any) -> Any:
    """Add, and return what was there before."""

    def emit(builder: Any, address: Any, value: Any) -> Any:
        return builder.atomic_rmw("add", address, value, "acq_rel")

    return types.int64(pointer, types.int64), emit


@primitive
def pause(_: Any) -> Any:
    """Tell the core that this is a waiting loop."""

    def emit(builder: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:
            call_llvm(builder, "llvm.aarch64.hint", ir.VoidType(), I32(1))

    return types.none(), emit


@primitive
def yield_core(_: Any) -> Any:
    """Let the operating system run another thread here, if one is waiting."""
    return types.int32(), lambda builder: call_llvm(builder, YIELD_SYMBOL, I32)


@primitive
def call_entry(_: Any, entry: Any, start: Any, stop: Any, part: Any, scratch: Any, arguments: Any) -> Any:
    def emit(builder: Any, entry: Any, *values: Any) -> None:
        function = builder.inttoptr(entry, ENTRY_TYPE.as_pointer())
        builder.call(function, [*values[:-1], builder.ptrtoint(values[-1], I64)])

    return types.none(*[types.int64] * 5, arguments), emit


def _emit_swap_mode(builder: Any, mode: Any) -> Any:
    if IS_X86:
        cell = cgutils.alloca_once(builder, I32)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
        previous = builder.zext(builder.load(cell), I64)
        builder.store(builder.trunc(mode, I32), cell)
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
        return previous
    if IS_ARM:
        previous = call_llvm(builder, "llvm.aarch64.get.fpcr", I64)
        call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return previous
    return mode


@primitive
def enter_ieee_mode(_: Any) -> Any:
    """Undo flush-to-zero, which another library may have set in this thread. Returns the mode to restore."""
    return types.int64(), lambda builder: _emit_swap_mode(builder, I64(_X86_DEFAULT_MODE if IS_X86 else 0))


@primitive
def restore_mode(_: Any, mode: Any) -> Any:
    return types.int64(types.int64), _emit_swap_mode
