"""Numba's rules for typing and lowering, cut down to what a kernel may use: numbers, tuples, records and `range`.

Numba's own contexts load all of NumPy, strings and containers, and try their rules on every `+`.
"""

import abc
import copy
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils, cpu, datamodel, typing
from numba.extending import models, register_model, typeof_impl

from .targets import on_gpu

BUILTINS: dict[Any, "Callee"] = {}
"""Python functions that kernels get in a version of ours."""

_SIZES: dict[str, int] = {}


class Callee(types.Dummy, types.Callable):
    """A function of the kernel language. It is its own Numba type, so kernels can pass it around at no cost."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(f"{function.__name__}.{id(self):x}")
        self.function = function

    def __init_subclass__(cls) -> None:
        register_model(cls)(models.OpaqueModel)

    @abc.abstractmethod
    def emit_call(self, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        """Write the instructions of a call that `get_call_type` has given this signature."""

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return self


typeof_impl.register(Callee)(lambda callee, _: callee)


class _Operation(types.Function):
    """One of Numba's functions or operators, which remembers the signature for each set of argument types."""

    def __init__(self, templates: Any) -> None:
        super().__init__(templates)
        self._signatures: dict[Any, Any] = {}

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        key = (*arguments, *dict(keywords).items())
        if key not in self._signatures:
            self._signatures[key] = super().get_call_type(context, arguments, keywords)
        return self._signatures[key]

    def augment(self, other: Any) -> Any:
        return _Operation(self.templates + other.templates)


register_model(_Operation)(models.OpaqueModel)


class _TypingContext(typing.BaseContext):
    def load_additional_registries(self) -> None:
        from numba.core.typing import mathdecl, npydecl

        self.install_registry(mathdecl.registry)
        self.install_registry(npydecl.registry)

    def install_registry(self, registry: Any) -> None:
        super().install_registry(_without_methods(registry))

    def resolve_value_type(self, value: Any) -> Any:
        known = (BUILTINS.get(value) or self._lookup_global(value)) if callable(value) else None
        return known or super().resolve_value_type(value)

    def insert_global(self, value: Any, kind: Any) -> None:
        super().insert_global(value, _Operation(kind.templates) if type(kind) is types.Function else kind)


@functools.cache
def _without_methods(registry: Any) -> Any:
    """The methods of arrays, lists and strings. Installing one would load Numba's own contexts."""
    view = copy.copy(registry)
    view.attributes = [each for each in registry.attributes if not hasattr(each, "_overload_func")]
    return view


class _CallConvention(callconv.CPUCallConv):
    """Raising becomes a call of an outside function, for which a kernel is refused unless that code is dead.

    So no caller needs to check a status.
    """

    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "raise_an_exception"), [])
        builder.unreachable()

    return_status_propagate = return_user_exc


class _TargetContext(cpu.CPUContext):
    @property
    def call_conv(self) -> Any:
        return _CallConvention(self)

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401
        from numba.np import arrayobj  # noqa: F401 (records)

        self.install_registry(mathimpl.registry)

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        if isinstance(function, Callee):
            return lambda builder, values, loc=None: function.emit_call(self, builder, signature, values)
        return super().get_function(function, signature, _firstcall)

    def get_abi_sizeof(self, kind: Any) -> int:
        """It is asked for every variable, and LLVM would parse a module for each answer."""
        if (name := str(kind)) not in _SIZES:
            _SIZES[name] = super().get_abi_sizeof(kind)
        return _SIZES[name]

    def post_lowering(self, module: Any, library: Any) -> None:
        """Kernels allocate nothing, so Numba's runtime is not linked in."""


def target_context() -> Any:
    """For the device that is being lowered for. Its `typing_context` is the other half, which both devices share."""
    return _target_context(on_gpu())


@functools.cache
def _target_context(is_gpu: bool) -> Any:
    """With NumPy's error model, a division never raises."""
    if is_gpu:  # a manager remembers each type's layout, and a vector has another one there
        layouts = datamodel.DataModelManager(datamodel.default_manager._handlers)  # noqa: SLF001
        return _target_context(False).subtarget(data_model_manager=layouts)
    context = _TargetContext(_TypingContext())
    return context.subtarget(enable_nrt=False, error_model=callconv.create_error_model("numpy", context))
