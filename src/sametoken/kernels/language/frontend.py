"""From a Python function to LLVM IR, through those of Numba's stages that a kernel needs.

`numba.njit` would also optimise each function and make machine code of it, only for that to be inlined and
optimised again. Here a function's bytecode is read once, however many types it is called with, and only the versions
that are called in the end are lowered.
"""

import contextlib
import copy
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from numba import types
from numba.core import analysis, compiler, errors, funcdesc, ir_utils, rewrites, ssa, typed_passes, typeinfer
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack

from .contexts import Callee, target_context
from .instructions import Lower, emit_call
from .targets import on_gpu

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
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
        return emit_call(builder, unit.descriptor, values)


class _PlainWarnings:
    """In place of Numba's, which swaps the warning filters of all threads while it types each statement."""

    def catch_warnings(self, **_: Any) -> Any:
        return contextlib.nullcontext()


class Version:
    """A function whose variables have been typed."""

    def __init__(self, function: Function, arguments: tuple[Any, ...], code: Any, code_without_phis: Any) -> None:
        context = target_context()
        self._function, self._code = function, code_without_phis
        self._units: dict[bool, Unit] = {}
        inferer = typeinfer.TypeInferer(context.typing_context, code, _PlainWarnings())
        with context.typing_context.callstack.register(context.target, inferer, code.func_id, arguments):
            for index, (name, kind) in enumerate(zip(code.arg_names, arguments, strict=True)):
                inferer.seed_argument(name, index, kind)
            inferer.build_constraint()
            inferer.propagate()
            self._variable_types, result, self._call_types = inferer.unify()
        self.signature = result(*arguments)

    @property
    def unit(self) -> "Unit":
        """For the device that is being lowered for."""
        if on_gpu() not in self._units:
            self._units[on_gpu()] = self._lower()
        return self._units[on_gpu()]

    def _lower(self) -> "Unit":
        context = target_context()
        descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            self._code, self._variable_types, self.signature.return_type, self._call_types,
            mangler=lambda name, *_, **__: f"{name}.{next(_numbers)}",
            inline=self._function.is_inlined or on_gpu(), noalias=False, abi_tags=(),
        )  # fmt: skip
        unit = Unit(descriptor)
        with context.push_code_library(unit):
            Lower(context, unit, descriptor, self._code, metadata={}).lower()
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
        self.callees[library] = None
        for each in getattr(library, "_linking_libraries", ()):
            self.add_linking_library(each)

    def get_llvm_str(self) -> str:
        return self._text


def functions_named_by(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Itself, the functions of the language that it names, and those that they name."""
    functions = [function]
    for each in functions:
        named = [each.__globals__.get(name) for name in each.__code__.co_names]
        named += [cell.cell_contents for cell in each.__closure__ or ()]
        functions += {one.function for one in named if isinstance(one, Function)}.difference(functions)
    return functions


def translate(function: Callable[..., Any], parameters: tuple[Any, ...]) -> tuple[Any, list[str]]:
    """Returns Numba's descriptor of the function, and the IR of it and of all that it calls."""
    flags = compiler.Flags()
    flags.nrt, flags.error_model = False, "numpy"
    with global_compiler_lock, ConfigStack().enter(flags), _collecting_rarely():
        target_context().refresh()
        units = [Function(function).version(parameters).unit]
    for unit in units:
        units += [callee for callee in getattr(unit, "callees", ()) if callee not in units]
    return units[0].descriptor, [unit.get_llvm_str() for unit in units]


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Numba makes so many objects that full collections would take a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _read(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Numba's IR, without the branches that constants rule out: in SSA form for typing, and as lowering takes it."""
    context = target_context()
    state = compiler.StateDict(func_ir=compiler.run_frontend(function), typemap=None, calltypes=None, args=arguments)
    state.typingctx, state.targetctx = context.typing_context, context
    analysis.dead_branch_prune(state.func_ir, arguments)
    rewrites.rewrite_registry.apply("before-inference", state)
    code = ssa.reconstruct_ssa(state.func_ir)
    code._definitions = ir_utils.build_definitions(code.blocks)  # noqa: SLF001
    state.func_ir = copy.copy(code)
    typed_passes.PreLowerStripPhis().run_pass(state)
    return code, state.func_ir
