"""Checks a finished output against its schema, because a grammar can admit a little more than its schema does."""

import contextlib
import contextvars
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import jsonschema
import pydantic_core
import referencing

_BASE_STEPS, _STEPS_PER_CHARACTER = 20_000, 2
_STANDARD = jsonschema.Draft202012Validator
_ASCII_CLASSES = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}  # as in ECMA 262

_Errors = Iterator[jsonschema.ValidationError]
_steps: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("steps")


def validation_error(text: str, schema: Mapping[str, Any]) -> str | None:
    """Why the text is not JSON that fits the schema, if it is not. Where the check cannot tell, the grammar stands."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "the output does not fit its JSON schema: it is not a whole JSON value"
    _steps.set(iter(range(_BASE_STEPS + _STEPS_PER_CHARACTER * len(text))))
    try:
        # With an empty registry, no reference is ever fetched.
        error = next(_Validator(_without_dialects(schema), registry=referencing.Registry()).iter_errors(value), None)
    except Exception:  # a schema that llguidance takes may still be malformed, or past the budget
        return None
    return error and f"the output does not fit its JSON schema: at {error.json_path}, {error.message[:200]}"


def _without_dialects(schema: Any) -> Any:
    """llguidance ignores `$schema`, and with it jsonschema would turn to a validator that has no budget."""
    if isinstance(schema, list):
        return list(map(_without_dialects, schema))
    if not isinstance(schema, Mapping):
        return schema
    if isinstance(name := schema.get("$id"), str) and name.startswith("#"):  # how earlier drafts give an anchor
        schema = {
            "$anchor" if key == "$id" else key: name[1:] if key == "$id" else each for key, each in schema.items()
        }
    return {
        key: value if key in ("const", "enum") and not _is_schema(value) else _without_dialects(value)
        for key, value in schema.items()
        if key != "$schema" or not isinstance(value, str)
    }


def _is_schema(value: Any) -> bool:
    """A property may be called "const"."""
    return isinstance(value, Mapping) and "$schema" in value


@functools.lru_cache(maxsize=256)
def _searcher(pattern: str) -> Any:
    """Rust's expressions, as in llguidance. Python's can take exponential time. None if it is too large."""
    pattern = re.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), pattern)
    with contextlib.suppress(pydantic_core.SchemaError):
        return pydantic_core.SchemaValidator(pydantic_core.core_schema.str_schema(pattern=pattern)).isinstance_python
    return None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and (search := _searcher(pattern)) and not search(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, each in patterns.items():
            if _searcher(pattern)(key):
                yield from validator.descend(value[key], each, path=key)


def _additional_properties(validator: Any, additional: Any, value: Any, schema: Any) -> _Errors:
    named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in named and not any(_searcher(pattern)(key) for pattern in patterns):
            yield from validator.descend(value[key], additional, path=key)


def _multiple_of(validator: Any, factor: float, value: Any, schema: Any) -> _Errors:
    """In decimal, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and (abs(value) == math.inf or Fraction(str(value)) % Fraction(str(factor))):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {factor}")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    """Earlier drafts give tuples as a list."""
    draft = jsonschema.Draft7Validator if isinstance(items, list) else _STANDARD
    return draft.VALIDATORS["items"](validator, items, value, schema)


def _exclusive(keyword: str, inclusive: str) -> Callable[..., Any]:
    """Draft 4 gives a flag beside the inclusive bound."""

    def check(validator: Any, bound: Any, value: Any, schema: Any) -> Any:
        if isinstance(bound, bool):
            bound = schema.get(inclusive) if bound else None
        return None if bound is None else _STANDARD.VALIDATORS[keyword](validator, bound, value, schema)

    return check


def _counted(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def check(*arguments: Any) -> Any:
        if next(_steps.get(), None) is None:
            raise OverflowError("it takes too many steps")
        return keyword(*arguments)

    return check


_KEYWORDS = {
    **_STANDARD.VALIDATORS,
    "additionalItems": jsonschema.Draft7Validator.VALIDATORS["additionalItems"],
    "additionalProperties": _additional_properties,
    "exclusiveMaximum": _exclusive("exclusiveMaximum", "maximum"),
    "exclusiveMinimum": _exclusive("exclusiveMinimum", "minimum"),
    "items": _items,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    # llguidance refuses it, and jsonschema's uses Python's expressions.
    "unevaluatedProperties": lambda *arguments: None,
}
_Validator: Any = jsonschema.validators.extend(_STANDARD, {name: _counted(each) for name, each in _KEYWORDS.items()})
