"""Turns a kernel into machine code for this CPU, or into PTX, once for each machine."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types

from .. import code_cache
from . import frontend
from .contexts import target_context
from .cpu import machine_code
from .cpu.compile_queue import QUEUE
from .cpu.memset import MEMSET_IR
from .cpu.target import CPU_FEATURES, CPU_NAME, IS_X86, TRIPLE
from .cpu.threads import ENTRY_TYPE, YIELD_SYMBOL
from .cuda import ptx
from .instructions import emit_call
from .pointers import Address, PointerType, Weights
from .primitive import I64
from .sharing import group_share
from .targets import lowering_for_gpu

_USES_LIBC = IS_X86 and "linux" in TRIPLE  # for memset, and for fmaf on a CPU that lacks the instruction
_PREFIX = "sametoken_"


class Kernel:
    """A function `(start, stop, part, scratch, *arguments)` that does one task of an operation.

    The task covers items `start` to `stop` (rows, usually) and one `part` of the work on them. `scratch` belongs
    to the task. Each argument is annotated as `int`, `float` or a pointer. On a GPU, a lane group runs a task.
    """

    num_groups: int | None = None

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @functools.cached_property
    def _size(self) -> int:
        """The bytes of its bytecode and of all that it names, which is a guess at how long it takes to compile."""
        return sum(len(each.__code__.co_code) for each in frontend.functions_named_by(self._function))

    @functools.cached_property
    def has_prange(self) -> bool:
        return cast(frontend.Function, group_share).function in frontend.functions_named_by(self._function)

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self._function, include_extras=True)
        return {name: hint for name, hint in hints.items() if name != "return"}

    def check(self, arguments: Sequence[Any]) -> np.dtype[Any] | None:
        """Raises TypeError unless they fit its parameters. Returns the type of the one annotated as `Weights`.

        A pointer is given as an array of its type, or as 0 if the kernel will not follow it.
        """
        parameters, weights = list(self._parameters.items())[4:], None
        if len(arguments) != len(parameters):
            raise TypeError(f"kernel {self.name()} takes {len(parameters)} arguments, not {len(arguments)}")
        for (name, annotation), value in zip(parameters, arguments, strict=True):
            dtype = value.dtype if getattr(value, "shape", ()) else None
            is_integer = isinstance(value, int | np.integer)
            if annotation is int or annotation is float:
                fits = is_integer if annotation is int else isinstance(value, float)
            elif annotation is Address:
                fits = is_integer or dtype is not None
            elif annotation is Weights:
                fits, weights = dtype is not None, dtype
            else:
                fits = (is_integer and not value) if dtype is None else dtype == annotation.__metadata__[0].stored
            if not fits:
                found = type(value).__name__ if dtype is None else f"an array of {dtype}"
                expected = "weights" if annotation is Weights else _native_type(annotation, None)
                raise TypeError(f"kernel {self.name()} takes {expected} for {name}, not {found}")
        return weights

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
        descriptor, modules = self._translate(weights)
        symbol, target = _PREFIX + self.name(weights), (TRIPLE, CPU_NAME, CPU_FEATURES)
        modules = [str(_entry(symbol, descriptor)), *modules]
        return machine_code.Source(symbol, modules, target, [YIELD_SYMBOL], None if _USES_LIBC else MEMSET_IR)

    def ptx(self, weights: np.dtype[Any] | None = None) -> tuple[str, str]:
        """Its text, from the code cache if it is there, and the name of its entry."""
        name = self.name(weights)
        if not (text := code_cache.read(name, for_gpu=True)):
            with QUEUE.turn_to_compile(), lowering_for_gpu():
                descriptor, modules = self._translate(weights)
                entry = ptx.entry_module(_PREFIX + name, descriptor, self.num_groups)
                text = ptx.compile_to_ptx(_PREFIX + name, [str(entry), *modules]).encode()
            code_cache.write(name, text, for_gpu=True)
        return text.decode(), _PREFIX + name

    def has_cached_ptx(self, weights: np.dtype[Any] | None = None) -> bool:
        return code_cache.read(self.name(weights), for_gpu=True) is not None

    def _translate(self, weights: np.dtype[Any] | None) -> tuple[Any, list[str]]:
        return frontend.translate(
            self._function, tuple(_native_type(each, weights) for each in self._parameters.values())
        )


class BlockKernel(Kernel):
    """A GPU's kernel whose task takes a whole block of `num_groups` lane groups. Its scratch is shared memory."""

    def __init__(self, function: Callable[..., None], num_groups: int) -> None:
        super().__init__(function)
        self.num_groups = num_groups


def wait_until_compiled() -> None:
    """Returns when every kernel that was named is ready and no compile worker runs, so that timings are undisturbed."""
    QUEUE.wait_until_idle()


def _native_type(annotation: Any, weights: np.dtype[Any] | None) -> Any:
    if annotation in (int, Address, float):
        return types.float64 if annotation is float else types.int64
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
