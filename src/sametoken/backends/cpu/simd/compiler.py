"""Turns a kernel into machine code, once for each machine, and gives its address."""

import ctypes
import functools
import sys
import threading
import typing
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types

from ..code_cache import cached_code
from .contexts import target_context
from .frontend import translate
from .memset import MEMSET_IR
from .pointers import PointerType
from .primitive import I64, call_llvm
from .target import CPU_FEATURES, CPU_NAME, IS_X86, TRIPLE
from .threads import ENTRY_TYPE, YIELD_SYMBOL

_TOOLCHAIN = f"{TRIPLE} {CPU_NAME} {CPU_FEATURES} numba {numba.__version__} llvmlite {llvmlite.__version__}"
_USES_LIBC = IS_X86 and "linux" in TRIPLE  # for memset, and for fmaf on a CPU that lacks the instruction
_PREFIX = "sametoken_"
_lock = threading.Lock()


class Kernel:
    """A function `(start, stop, part, scratch, *arguments)` that does one task of an operation.

    The task covers items `start` to `stop` (rows, usually) and one `part` of the work on them. `scratch` belongs
    to the thread. Each argument is annotated as `int`, `float` or a pointer.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._addresses: dict[str, int] = {}

    def name(self, weights: np.dtype[Any] | None = None) -> str:
        return self._function.__name__ + ("" if weights is None else f"_{weights}")

    def address(self, weights: np.dtype[Any] | None = None) -> int:
        """The native entry. `weights` is the type behind an argument annotated as `Weights`."""
        name = self.name(weights)
        with _lock:
            if name not in self._addresses:
                linker = _linker()
                linker.add_object_file(llvm.ObjectFileRef.from_data(self.object_code(weights)))
                linker.finalize_object()
                self._addresses[name] = linker.get_function_address(_PREFIX + name)
            return self._addresses[name]

    def object_code(self, weights: np.dtype[Any] | None = None) -> bytes:
        """An object file, from the code cache if it is there."""
        return cached_code(self.name(weights), _TOOLCHAIN, lambda: bytes(_machine().emit_object(self.module(weights))))

    def module(self, weights: np.dtype[Any] | None = None) -> Any:
        """The optimised LLVM module, which exports only the entry."""
        return _compile(self._function, _PREFIX + self.name(weights), weights)


def _native_type(annotation: Any, weights: np.dtype[Any] | None) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    (pointer,) = annotation.__metadata__
    return pointer if isinstance(pointer, PointerType) else PointerType(weights)


def _compile(function: Callable[..., None], symbol: str, weights: np.dtype[Any] | None) -> Any:
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = [_native_type(hint, weights) for name, hint in hints.items() if name != "return"]
    descriptor, texts = translate(function, tuple(parameters))
    module = llvm.parse_assembly(str(_entry(symbol, descriptor)))
    for text in texts:
        module.link_in(llvm.parse_assembly(text))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    _optimize(module)
    # The code is stored and loaded by itself, so it must not raise, allocate or call a maths library.
    outside = {f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")}
    if outside - {YIELD_SYMBOL}:
        raise RuntimeError(f"kernel {symbol} calls outside code: {sorted(outside)}")
    if not _USES_LIBC and any(function.name.startswith("llvm.memset") for function in module.functions):
        _add_memset(module)
    return module


def _add_memset(module: Any) -> None:
    helpers = llvm.parse_assembly(MEMSET_IR)
    helpers.triple, helpers.data_layout = module.triple, module.data_layout
    names = [function.name for function in helpers.functions]
    module.link_in(helpers)
    for name in names:
        module.get_function(name).linkage = "internal"


def _optimize(module: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = llvm.create_pass_builder(_machine(), options)
    builder.getModulePassManager().run(module, builder)


def _entry(symbol: str, kernel: Any) -> Any:
    """A module with a function of ENTRY_TYPE that reads the arguments, 8 bytes each, and calls the kernel."""
    context = target_context()
    module, kinds = context.create_module(symbol), [context.get_value_type(each) for each in kernel.argtypes]
    entry = ir.Function(module, ENTRY_TYPE, symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    start, stop, part, scratch, arguments = entry.args
    values = [start, stop, part, builder.inttoptr(scratch, kinds[3])]
    for index, kind in enumerate(kinds[4:]):
        values.append(builder.load(builder.inttoptr(builder.add(arguments, I64(8 * index)), kind.as_pointer())))
    inner = context.declare_function(module, kernel)
    status, _ = context.call_conv.call_function(builder, inner, kernel.restype, kernel.argtypes, values)
    with builder.if_then(status.is_error):  # dead code, unless the kernel can raise
        call_llvm(builder, "raise_an_exception", ir.VoidType())
    builder.ret_void()
    return module


def _machine(triple: str = TRIPLE, cpu: str = CPU_NAME) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=CPU_FEATURES, opt=3, reloc="static" if IS_X86 else "default", jit=True
    )


@functools.cache
def _linker() -> Any:
    if sys.platform == "win32":
        yield_function = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_function = ctypes.CDLL(None).sched_yield
    llvm.add_symbol(YIELD_SYMBOL, ctypes.cast(yield_function, ctypes.c_void_p).value)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
