"""From a kernel's LLVM IR to an object file.

This file is also the program of a compile worker, so it imports nothing of sametoken, and a worker starts quickly.
"""

import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Source(NamedTuple):
    symbol: str  # of the entry
    modules: list[str]
    target: tuple[str, str, str]  # the triple, the CPU and its features
    imports: list[str]  # the outside functions that it may call
    memset: str | None  # a module that defines memset, where the system's cannot be used


def target_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc="static" if triple.startswith("x86_64") else "default", jit=True
    )


def object_code(source: Source) -> bytes:
    return bytes(target_machine(*source.target).emit_object(optimized_module(source)))


def optimized_module(source: Source) -> Any:
    """It exports only the entry."""
    module, *others = map(llvm.parse_assembly, source.modules)
    for other in others:
        module.link_in(other)
    module.verify()
    _export_only(module, source.symbol)
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = llvm.create_pass_builder(target_machine(*source.target), options)
    builder.getModulePassManager().run(module, builder)
    # The code is stored and loaded by itself, so it must not raise, allocate or call a maths library.
    declared = [function.name for function in module.functions if function.is_declaration]
    if outside := [name for name in declared if not name.startswith("llvm.") and name not in source.imports]:
        raise RuntimeError(f"kernel {source.symbol} calls outside code: {sorted(outside)}")
    if source.memset and any(name.startswith("llvm.memset") for name in declared):
        helpers = llvm.parse_assembly(source.memset)
        helpers.triple, helpers.data_layout = module.triple, module.data_layout
        module.link_in(helpers)
        _export_only(module, source.symbol)
    return module


def _export_only(module: Any, symbol: str) -> None:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"


def _serve() -> None:
    """Answers each source on standard input with its object code. It ends with that input, even in mid-compile."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    sources: queue.SimpleQueue[Source] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                sources.put(Source(*pickle.load(sys.stdin.buffer)))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            pickle.dump(object_code(sources.get()), sys.stdout.buffer)
            sys.stdout.buffer.flush()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _serve()
