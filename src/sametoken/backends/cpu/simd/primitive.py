"""How a Python name becomes a few LLVM instructions, and how Python functions are built from those."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import njit
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

# NumPy's error model: a division is one instruction and never raises.
JIT_OPTIONS = {"error_model": "numpy", "_nrt": False}


def inline(function: Function) -> Function:
    """Make a function callable from kernels, and from nowhere else. It is compiled for each set of argument types."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, **JIT_OPTIONS}
    return cast(Function, njit(**options)(function))


def primitive(typer: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """Define an operation of the kernel language.

    `typer` takes a typing context and the arguments' types. It returns the signature and a function
    `emit(builder, *values)` that writes the instructions.
    """

    def define(*argument_types: Any) -> tuple[Any, Callable[..., Any]]:
        signature, emit = typer(*argument_types)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        return signature, generate

    return intrinsic(functools.wraps(typer)(define))


def call_llvm(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)
