"""`watch.py REPORT SCRIPT ARGUMENT...` runs a script, and writes down which kernels it loaded and which were called."""

import ctypes
import json
import runpy
import sys
import threading
from pathlib import Path

import llvmlite.binding as llvm

from sametoken.kernels.language import compiler

# Kernels are called from native code, so each gets a native entry that sets a flag and goes on to the real one.
ENTRY = """
define void @{name}(i64 %start, i64 %stop, i64 %part, i64 %scratch, i64 %arguments) {{
  store volatile i8 1, ptr inttoptr (i64 {flag} to ptr)
  call void inttoptr (i64 {real} to ptr)(i64 %start, i64 %stop, i64 %part, i64 %scratch, i64 %arguments)
  ret void
}}
"""
real_address, flags, entries, lock = compiler.Kernel.address, {}, {}, threading.Lock()
linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), compiler._machine())


def watched_address(kernel, weights=None):
    name, real = kernel.name(weights), real_address(kernel, weights)
    with lock:
        if name not in entries:
            flags[name] = ctypes.c_bool()
            text = ENTRY.format(name=f"watched_{name}", flag=ctypes.addressof(flags[name]), real=real)
            linker.add_module(llvm.parse_assembly(text))
            entries[name] = linker.get_function_address(f"watched_{name}")
        return entries[name]


compiler.Kernel.address = watched_address
report, sys.argv = Path(sys.argv[1]), sys.argv[2:]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    report.write_text(json.dumps({name: flag.value for name, flag in flags.items()}))
