"""Reads and writes JSON of any size without stalling other threads."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...text.tools.cursor import finite_number
from .errors import ApiError

MAX_NESTING = 64
MAX_CONTAINERS = 200_000  # objects, arrays and fields in a body

_ITEMS_AT_ONCE = 64
_LONG_JSON = 1 << 16
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')


def parse_body(data: bytes) -> Any:
    """Checks the size first, since parsing takes many times the memory of the text and lets no other thread run."""

    def count(text: bytes) -> int:
        return sum(map(text.count, b"[{:"))

    if count(data) > MAX_CONTAINERS and count(_STRING.sub(lambda string: b"", data)) > MAX_CONTAINERS:
        raise ApiError(f"the JSON has more than {MAX_CONTAINERS} objects, arrays and fields")
    return parse_json(data)


def parse_json(data: bytes | str) -> Any:
    parse_int = (lambda text: int(text)) if len(data) > _LONG_JSON else int  # in Python code, other threads get turns
    try:
        value = json.loads(data, parse_int=parse_int, parse_float=finite_number, parse_constant=finite_number)
    except ValueError as error:
        raise ApiError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
        if not level:
            return value
    raise _too_deep()


def json_pieces(value: Any) -> Iterator[str]:
    """What `json.dumps` gives, in pieces. It holds the interpreter's lock for all that it is given at once."""
    if isinstance(value, dict) and value:
        for index, (key, each) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from json_pieces(each)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield (", " if start else "[") + json.dumps(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    else:
        yield json.dumps(value)


def _children(value: Any) -> Iterable[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return () if {dict, list}.isdisjoint(map(type, children)) else children


def _too_deep() -> ApiError:
    return ApiError(f"the JSON is nested more than {MAX_NESTING} deep")
