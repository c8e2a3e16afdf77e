"""How a Python name becomes a few LLVM instructions, and how Python functions are built from those."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors

from . import frontend
from .contexts import BUILTINS, Callee

Function = TypeVar("Function", bound=Callable[..., Any])
Typer = Callable[..., tuple[Any, Callable[..., Any]]]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def inline(function: Function) -> Function:
    """Make a function callable from kernels, and from nowhere else. It is compiled for each set of argument types."""
    return cast(Function, frontend.Function(function))


def subroutine(function: Function) -> Function:
    """Like `inline`, but it stays a function. That compiles quicker where it is long or deep inside loops."""
    return cast(Function, frontend.Function(function, is_inlined=False))


class _Intrinsic(Callee):
    def __init__(self, typer: Typer) -> None:
        super().__init__(typer)
        self._signatures: dict[tuple[Any, ...], Any] = {}
        self._generators: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        """The typer sees the values of constants only if it refuses their types."""
        if keywords:
            raise errors.TypingError(f"{self.function.__name__} must be called without keywords")
        if (key := tuple(arguments)) not in self._signatures:
            try:
                signature, generate = self.function(context, *map(types.unliteral, arguments))
            except errors.NumbaError:
                signature, generate = self.function(context, *arguments)
            self._signatures[key], self._generators[signature.args] = signature, generate
        return self._signatures[key]

    def emit_call(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return self._generators[signature.args](context, builder, signature, values)


def intrinsic(typer: Typer) -> Any:
    """As `numba.extending.intrinsic`, which would load all of Numba's compiler."""
    return _Intrinsic(typer)


def primitive(typer: Typer) -> Any:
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


def _extreme(beats: Callable[[Any, Any], Any]) -> Any:
    """Python's `min` or `max` of numbers: the first, unless a later one beats it."""

    def extreme(typing: Any, *arguments: Any) -> Any:
        if not all(isinstance(each, types.Number | types.Boolean) for each in arguments):
            raise errors.TypingError(f"min and max take numbers, not {arguments}")
        common = typing.unify_types(*arguments)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            compare = context.get_function(beats, types.boolean(common, common))
            return functools.reduce(lambda a, b: builder.select(compare(builder, (b, a)), b, a), values)

        return common(*[common] * len(arguments)), generate

    return intrinsic(extreme)


@primitive
def _int(_: Any, number: Any) -> Any:
    """An integer keeps its width."""
    if not isinstance(number, types.Integer | types.Float | types.Boolean):
        raise errors.TypingError(f"int takes a number, not {number}")
    result = number if isinstance(number, types.Integer) else types.int64
    return result(result), lambda builder, value: value


# Numba implements these in Python, and would compile that by itself for each set of types.
BUILTINS.update({min: _extreme(operator.lt), max: _extreme(operator.gt), int: _int})
