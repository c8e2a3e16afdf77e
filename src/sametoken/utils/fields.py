"""Dataclasses whose fields are declared once, each with pydantic's constraints and a description.

Validation, documentation, keyword arguments, command-line flags and request bodies all follow from that declaration.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_args

from pydantic.fields import FieldInfo

from .checks import valid

P = ParamSpec("P")
T = TypeVar("T")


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
    """For `__post_init__`: replace each given value by its validated one, or raise an `ArgumentError`.

    A default is taken as it is, so the validator of a field whose default is None never sees None.
    """
    for field in dataclasses.fields(cls):
        if (value := getattr(instance, field.name)) is not field.default:
            object.__setattr__(instance, field.name, valid(field.name, value, field.type))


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


def _field_docs(cls: Any, heading: str) -> str:
    entries = (f"{name}: {field.description}" for name, field in declared_fields(cls).items())
    wrapped = (textwrap.fill(entry, 100, initial_indent=" " * 4, subsequent_indent=" " * 8) for entry in entries)
    return "\n".join([f"{heading}:", *wrapped])
