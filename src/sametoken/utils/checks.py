"""Checks of users' arguments. Each returns the value as a plain Python object or raises `ArgumentError`."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

import numpy as np

from ..errors import ArgumentError

T = TypeVar("T")

LARGEST_NUMBER = 1e30
"""Users' numbers stay below it, so that they are finite in float32."""


def integer(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{name} must be an integer, not {describe(value)}")
    _in_range(name, int(value), lowest, highest)
    return int(value)


def optional_integer(name: str, value: Any, lowest: float = -math.inf, highest: float = math.inf) -> int | None:
    return None if value is None else integer(name, value, lowest, highest)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number, not {describe(value)}")
    _in_range(name, value, -LARGEST_NUMBER, LARGEST_NUMBER)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {describe(value)}")
    return bool(value)


def one_of(name: str, value: Any, options: Iterable[T]) -> T:
    for option in options:
        if type(value) is type(option) and value == option:
            return option
    raise ArgumentError(f"{name} must be {' or '.join(map(repr, options))}, not {describe(value)}")


def items(name: str, values: Any) -> list[Any]:
    """The elements of a list, a tuple, an iterator, a NumPy array or a tensor."""
    if hasattr(values, "columns"):  # iterating over a table gives its columns
        raise ArgumentError(f"{name} must be a list, not a table ({type(values).__name__}). Pass one of its columns")
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise ArgumentError(f"{name} must be a list, not {describe(values)}")
    return list(values)


def integers(name: str, values: Any) -> list[int]:
    values = items(name, values)
    return values if set(map(type, values)) <= {int} else [integer(f"each of {name}", value) for value in values]


def within(what: str, values: Iterable[int], limit: int, limit_name: str) -> None:
    for value in values:
        if not 0 <= value < limit:
            raise ArgumentError(f"{what} {value} is out of range: {limit_name} from 0 to {limit - 1}")


@contextlib.contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say which of several inputs an `ArgumentError` is about."""
    try:
        yield
    except ArgumentError as error:
        raise type(error)(f"{subject}: {error}") from None


def describe(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _in_range(name: str, value: Any, lowest: float, highest: float) -> None:
    if value != value:
        raise ArgumentError(f"{name} must be a number, not NaN")
    if value < lowest:
        raise ArgumentError(f"{name} must be at least {lowest:g}, not {value}")
    if value > highest:
        raise ArgumentError(f"{name} must be at most {highest:g}, not {value}")
