"""From a Python function to LLVM IR, through those of Numba's stages that a kernel needs.

`numba.njit` would also optimise each function and make machine code of it, only for that to be inlined and
optimised again. Here a function's bytecode is read once, however many types it is called with, and only the versions
that are called in the end are lowered.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import analysis, compiler, errors, funcdesc, ir_utils, lowering, postproc, rewrites, ssa, typed_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import user_function
from numba.core.targetconfig import ConfigStack

from .contexts import Callee, target_context

_numbers = itertools.count()


class Function(Callee):
    """It has a version for each set of argument types."""

    def __init__(self, function: Callable[..., Any], is_inlined: bool = True) -> None:
        super().__init__(function)
        self.is_inlined = is_inlined
        self._versions: dict[tuple[Any, ...], Version] = {}
        self._codes: dict[tuple[Any, ...], tuple[Any, Any]] = {}

    def version(self, arguments: tuple[Any, ...]) -> "Version":
        if arguments not in self._versions:
            nones = tuple(each if each == types.none else types.Any for each in arguments)  # they prune branches
            if nones not in self._codes:
                self._codes[nones] = _read(self.function, nones)
            self._versions[arguments] = Version(self, arguments, *self._codes[nones])
        return self._versions[arguments]

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        """A constant argument gets a version of its own only if the function cannot be typed without its value."""
        if keywords:
            raise errors.TypingError(f"{self.function.__name__} must be called without keywords")
        plain = tuple(each.literal_type if isinstance(each, types.Literal) else each for each in arguments)
        try:
            return self.version(plain).signature
        except (errors.TypingError, errors.ForceLiteralArg):
            if plain == tuple(arguments):
                raise
        return self.version(tuple(arguments)).signature

    def emit_call(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unit = self.version(signature.args).unit
        context.add_linking_libs([unit])
        return user_function(unit.descriptor, ())(context, builder, signature, values)


class Version:
    def __init__(self, function: Function, arguments: tuple[Any, ...], code: Any, code_without_phis: Any) -> None:
        context = target_context()
        self._function, self._code = function, code_without_phis
        self._typed = typed_passes.type_inference_stage(context.typing_context, context, code, arguments, None)
        self.signature = self._typed.return_type(*arguments)

    @functools.cached_property
    def unit(self) -> "Unit":
        context, typed = target_context(), self._typed
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            self._code, typed.typemap, typed.return_type, typed.calltypes,
            mangler=lambda name, *_, **__: f"{name}.{next(_numbers)}",
            inline=self._function.is_inlined, noalias=False, abi_tags=(),
        )  # fmt: skip
        unit = Unit(descriptor)
        with context.push_code_library(unit):
            lowering.Lower(context, unit, descriptor, self._code, metadata={}).lower()
        return unit


class Unit:
    """One function's IR, as text. To Numba it is a code library."""

    def __init__(self, descriptor: Any) -> None:
        self.descriptor, self._text = descriptor, ""
        self.callees: dict[Any, None] = {}  # units, and the libraries of functions that Numba implements in Python

    def create_ir_module(self, name: str) -> Any:
        return target_context().create_module(name)

    def add_ir_module(self, module: Any) -> None:
        self._text = str(module)

    def add_linking_library(self, library: Any) -> None:
        if not isinstance(library, Unit):
            library._ensure_finalized()  # which links in what it calls
        self.callees[library] = None

    def get_llvm_str(self) -> str:
        return self._text


def translate(function: Callable[..., Any], parameters: tuple[Any, ...]) -> tuple[Any, list[str]]:
    """Returns Numba's descriptor of the function, and the IR of it and of all that it calls."""
    flags = compiler.Flags()
    flags.nrt, flags.error_model = False, "numpy"
    with global_compiler_lock, ConfigStack().enter(flags):
        target_context().refresh()
        units = [Function(function).version(parameters).unit]
    for unit in units:
        units += [callee for callee in getattr(unit, "callees", ()) if callee not in units]
    return units[0].descriptor, [unit.get_llvm_str() for unit in units]


def _read(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Numba's IR, without the branches that constants rule out: in SSA form for typing, and as lowering takes it."""
    context = target_context()
    state = compiler.StateDict(func_ir=compiler.run_frontend(function), typemap=None, calltypes=None, args=arguments)
    state.typingctx, state.targetctx = context.typing_context, context
    analysis.dead_branch_prune(state.func_ir, arguments)
    rewrites.rewrite_registry.apply("before-inference", state)
    code = ssa.reconstruct_ssa(state.func_ir)
    code._definitions = ir_utils.build_definitions(code.blocks)
    state.func_ir = copy.copy(code)
    typed_passes.PreLowerStripPhis().run_pass(state)
    return code, state.func_ir
