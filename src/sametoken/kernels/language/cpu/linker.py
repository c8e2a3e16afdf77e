"""Loads machine code into this process. One thread at a time may call these functions."""

import ctypes
import functools
import sys
from typing import Any

import llvmlite.binding as llvm

from .machine_code import target_machine
from .target import CPU_FEATURES, CPU_NAME, TRIPLE
from .threads import YIELD_SYMBOL

_JUMP = """
define void @"{symbol}"(i64 %start, i64 %stop, i64 %part, i64 %scratch, i64 %arguments) {{
  %entry = load volatile ptr, ptr inttoptr (i64 {slot} to ptr)
  tail call void %entry(i64 %start, i64 %stop, i64 %part, i64 %scratch, i64 %arguments)
  ret void
}}
"""


def link(symbol: str, object_code: bytes) -> int:
    """Returns the symbol's address."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(object_code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))


def jump_through(slot: ctypes.c_void_p) -> int:
    """Returns the address of an entry that goes on to the one in `slot`, which the caller must keep alive."""
    symbol = f"sametoken_jump_{ctypes.addressof(slot):x}"
    _engine().add_module(llvm.parse_assembly(_JUMP.format(symbol=symbol, slot=ctypes.addressof(slot))))
    return int(_engine().get_function_address(symbol))


@functools.cache
def _engine() -> Any:
    if sys.platform == "win32":
        yield_function = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_function = ctypes.CDLL(None).sched_yield
    llvm.add_symbol(YIELD_SYMBOL, ctypes.cast(yield_function, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(TRIPLE, CPU_NAME, CPU_FEATURES))
