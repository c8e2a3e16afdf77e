"""Turns a kernel into machine code, once for each machine, and gives its address."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .. import code_cache
from . import frontend, machine_code
from .compile_queue import QUEUE
from .contexts import target_context
from .instructions import emit_call
from .memset import MEMSET_IR
from .pointers import PointerType
from .primitive import I64
from .target import CPU_FEATURES, CPU_NAME, IS_X86, TRIPLE
from .threads import ENTRY_TYPE, YIELD_SYMBOL

_USES_LIBC = IS_X86 and "linux" in TRIPLE  # for memset, and for fmaf on a CPU that lacks the instruction
_PREFIX = "sametoken_"


class Kernel:
    """A function `(start, stop, part, scratch, *arguments)` that does one task of an operation.

    The task covers items `start` to `stop` (rows, usually) and one `part` of the work on them. `scratch` belongs
    to the thread. Each argument is annotated as `int`, `float` or a pointer.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @functools.cached_property
    def _size(self) -> int:
        return frontend.code_size(self._function)

    def name(self, weights: np.dtype[Any] | None = None) -> str:
        return self._function.__name__ + ("" if weights is None else f"_{weights}")

    def address(self, weights: np.dtype[Any] | None = None) -> int:
        """The native entry. `weights` is the type behind an argument annotated as `Weights`.

        If the code is not in the cache, this only starts to compile it. A pool waits for that before it runs a program.
        """
        name = self.name(weights)
        return QUEUE.address(name, _PREFIX + name, functools.partial(self.source, weights), self._size)

    def object_code(self, weights: np.dtype[Any] | None = None) -> bytes:
        """An object file, from the code cache if it is there."""
        if not (code := code_cache.read(self.name(weights))):
            code_cache.write(self.name(weights), code := machine_code.object_code(self.source(weights)))
        return code

    def module(self, weights: np.dtype[Any] | None = None) -> Any:
        """The optimised LLVM module."""
        return machine_code.optimized_module(self.source(weights))

    def source(self, weights: np.dtype[Any] | None = None) -> machine_code.Source:
        hints = typing.get_type_hints(self._function, include_extras=True)
        parameters = tuple(_native_type(hint, weights) for name, hint in hints.items() if name != "return")
        descriptor, modules = frontend.translate(self._function, parameters)
        symbol, target = _PREFIX + self.name(weights), (TRIPLE, CPU_NAME, CPU_FEATURES)
        modules = [str(_entry(symbol, descriptor)), *modules]
        return machine_code.Source(symbol, modules, target, [YIELD_SYMBOL], None if _USES_LIBC else MEMSET_IR)


def wait_until_compiled() -> None:
    """Returns when every kernel that was named is ready and no compile worker runs, so that timings are undisturbed."""
    QUEUE.wait_until_idle()


def _native_type(annotation: Any, weights: np.dtype[Any] | None) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    (pointer,) = annotation.__metadata__
    return pointer if isinstance(pointer, PointerType) else PointerType(weights)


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
    emit_call(builder, kernel, values)
    builder.ret_void()
    return module


def _machine(triple: str = TRIPLE, cpu: str = CPU_NAME) -> Any:
    return machine_code.target_machine(triple, cpu, CPU_FEATURES)
