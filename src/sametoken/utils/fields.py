"""Dataclasses whose fields are declared once, each with pydantic's constraints and a description.

Validation, documentation, keyword arguments, command-line flags and request bodies all follow from that declaration.
"""

import dataclasses
import functools
import inspect
import numbers
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

import numpy as np
import pydantic
from pydantic.fields import FieldInfo

from ..errors import ArgumentError
from .checks import describe

P = ParamSpec("P")
T = TypeVar("T")

_TYPE_ERRORS = {
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "True or False",
    "string_type": "a string",
}
_BOUND_ERRORS = {"greater_than": "above", "greater_than_equal": "at least", "less_than_equal": "at most"}


class SoftDefault(str):
    """A default that gives way to a model's own. The same text, given by the caller, does not."""


class DeclaredField(NamedTuple):
    type: Any  # without its constraints
    default: Any
    description: str


def declared_fields(cls: Any) -> dict[str, DeclaredField]:
    declared = {}
    for field in dataclasses.fields(cls):
        plain_type, *metadata = get_args(field.type)
        description = next(each.description for each in metadata if isinstance(each, FieldInfo) and each.description)
        declared[field.name] = DeclaredField(plain_type, field.default, description)
    return declared


def validate_fields(instance: Any, cls: Any) -> None:
    """For `__post_init__`: replace each field of `cls` by its validated value, or raise an `ArgumentError`."""
    for name, adapter in _adapters(cls).items():
        if isinstance(value := getattr(instance, name), SoftDefault):
            continue
        try:
            object.__setattr__(instance, name, adapter.validate_python(_plain(value), strict=True))
        except pydantic.ValidationError as error:
            raise ArgumentError(_message(name, value, error.errors()[0])) from None


def with_field_docs(cls: type[T]) -> type[T]:
    cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\n{_field_docs(cls, 'Attributes')}"
    return cls


def takes_fields_of(
    cls: Callable[P, T], **defaults: Any
) -> Callable[[Callable[[Any, T], None]], Callable[Concatenate[Any, P], None]]:
    """Turns an `__init__` that takes one instance of a dataclass into one that takes that dataclass's arguments."""
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    for name, field in declared_fields(cls).items():
        own = inspect.signature(cls).parameters[name]
        parameters.append(own.replace(annotation=field.type, default=defaults.get(name, own.default)))
    signature = inspect.Signature(parameters)

    def decorate(init: Callable[[Any, T], None]) -> Any:
        @functools.wraps(init)
        def with_arguments(self: Any, /, *args: Any, **kwargs: Any) -> None:
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}() {error}") from None
            init(self, cls(*args, **defaults | kwargs))

        with_arguments.__signature__ = signature  # type: ignore[attr-defined]
        with_arguments.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
        with_arguments.__doc__ = _field_docs(cls, "Args")
        return with_arguments

    return decorate


@functools.cache
def _adapters(cls: Any) -> dict[str, pydantic.TypeAdapter[Any]]:
    return {field.name: pydantic.TypeAdapter(cls.__annotations__[field.name]) for field in dataclasses.fields(cls)}


def _plain(value: Any) -> Any:
    """NumPy's scalars count as Python's."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return int(value) if isinstance(value, numbers.Integral) else value


def _message(name: str, value: Any, error: Mapping[str, Any]) -> str:
    """Jobs store these in their records, and a resumed job must write the same bytes, so the wording is our own."""
    kind, context = error["type"], error.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind not in _BOUND_ERRORS:
        return f"{name} must be {_TYPE_ERRORS.get(kind) or context.get('expected', 'valid')}, not {describe(value)}"
    if value != value:
        return f"{name} must be a number, not NaN"
    (bound,) = context.values()
    return f"{name} must be {_BOUND_ERRORS[kind]} {bound:g}, not {value}"


def _field_docs(cls: Any, heading: str) -> str:
    entries = (f"{name}: {field.description}" for name, field in declared_fields(cls).items())
    wrapped = (textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
    return "\n".join([f"{heading}:", *wrapped])
