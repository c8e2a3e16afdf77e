"""Writes a JSON schema without references, and with as few unions as it can, for a template to show."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import ArgumentError
from .schemas import IMPLIED_TYPES, Schema, referred_to, type_of

_DEPTHS = (32, 8, 4, 2, 1, 0)  # down to which references are followed. The first that keeps to the budget is taken
_BASE_CHARACTERS, _MAX_GROWTH = 4000, 8


class Inlined(NamedTuple):
    schema: dict[str, Any]  # a value that may be null has `nullable`, as in OpenAPI
    is_whole: bool  # false if a reference was not followed, as it is recursive, leads nowhere or would add too much


def inlined(root: Schema) -> Inlined:
    budget = _BASE_CHARACTERS + _MAX_GROWTH * _size(root)
    for max_depth in _DEPTHS:
        with contextlib.suppress(OverflowError):
            inliner = _Inliner(root, max_depth, budget)
            return Inlined(inliner.schema(root, ("#",), 0), inliner.is_whole)
    raise AssertionError("following no reference takes nothing of the budget")


def described(schema: Schema, text: str) -> dict[str, Any]:
    """With this text after its description."""
    return {**schema, "description": f"{schema.get('description') or ''} {text}".lstrip()}


class _Inliner:
    def __init__(self, root: Schema, max_depth: int, budget: int) -> None:
        self._root, self._max_depth, self._budget = root, max_depth, budget
        self.is_whole = True

    def schema(self, given: Any, within: tuple[str, ...], depth: int) -> Any:
        """`within` has the references that led here."""
        if not isinstance(given, Mapping):
            return given
        part = functools.partial(self.schema, within=within, depth=depth + 1)
        schema = {key: value for key, value in given.items() if key not in ("$defs", "definitions")}
        if isinstance(properties := schema.get("properties"), Mapping):
            schema["properties"] = {name: {} if each is True else part(each) for name, each in properties.items()}
        if isinstance(patterns := schema.get("patternProperties"), Mapping):
            schema["patternProperties"] = {pattern: part(each) for pattern, each in patterns.items()}
        for key in schema.keys() & {"items", "prefixItems", "additionalProperties"}:
            schema[key] = list(map(part, schema[key])) if isinstance(schema[key], list) else part(schema[key])
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        parts = [self._followed(schema.pop("$ref"), within, depth)] if isinstance(schema.get("$ref"), str) else []
        if isinstance(schema.get("allOf"), list):
            parts += map(part, schema.pop("allOf"))
        for key in ("anyOf", "oneOf"):
            if isinstance(schema.get(key), list):
                parts.append(_union([each for each in map(part, schema.pop(key)) if isinstance(each, Mapping)]))
        return _with_type(_intersection([schema, *parts]))

    def _followed(self, reference: str, within: tuple[str, ...], depth: int) -> Any:
        try:
            target = referred_to(reference, self._root)
        except ArgumentError:
            target = None
        if target is None or reference in within or depth >= self._max_depth:
            self.is_whole = False
            kind = target.get("type") if isinstance(target, Mapping) else None
            return described({"type": kind} if kind else {}, f"See {reference} in the tool's JSON schema.")
        self._budget -= _size(target)
        if self._budget < 0:
            raise OverflowError
        return self.schema(target, (*within, reference), depth + 1)


def _intersection(schemas: list[Any]) -> dict[str, Any]:
    """All their properties and descriptions. Of any other keyword, the first counts."""
    schemas = [each for each in schemas if isinstance(each, Mapping)]
    if len(schemas) == 1:
        return dict(schemas[0])
    merged: dict[str, Any] = {}
    properties: dict[str, list[Any]] = {}
    required, descriptions = list[str](), list[str]()
    for schema in schemas:
        for key, value in schema.items():
            merged.setdefault(key, value)
            if key == "properties" and isinstance(value, Mapping):
                for name, each in value.items():
                    properties.setdefault(name, []).append(each)
            elif key == "required" and isinstance(value, list):
                required += map(str, value)
            elif key == "description" and isinstance(value, str):
                descriptions.append(value)
    gathered = {
        "properties": {name: _intersection(each) for name, each in properties.items()},
        "required": list(dict.fromkeys(required)),
        "description": " ".join(dict.fromkeys(descriptions)),
    }
    return merged | {key: value for key, value in gathered.items() if value}


def _union(options: list[Schema]) -> dict[str, Any]:
    """It keeps `anyOf` only if a list of types or of values cannot say the same."""
    others = [each for each in options if each.get("type") != "null"] or options
    is_nullable = len(others) < len(options) or any(each.get("nullable") for each in others)
    nullable = {"nullable": True} if is_nullable else {}
    if len(others) == 1:
        return {**others[0], **nullable}
    keywords = {key for each in others for key in each} - {"type", "title", "nullable"}
    if keywords == {"enum"} and all(isinstance(each.get("enum"), list) for each in others):
        return {"enum": [value for each in others for value in each["enum"]], **nullable}
    kinds = [_types(each) for each in others]
    typed = {"type": [kind for each in kinds for kind in each]} if all(kinds) else {}
    return {**typed, **nullable} if typed and not keywords else {**typed, "anyOf": others, **nullable}


def _with_type(schema: dict[str, Any]) -> dict[str, Any]:
    """Templates go by the type, so one that is implied is stated, and null is taken out of a list of them."""
    values = schema["enum"] if isinstance(schema.get("enum"), list) else []
    implied = list(map(type_of, values)) or [kind for key, kind in IMPLIED_TYPES.items() if key in schema][:1]
    kinds = list(dict.fromkeys(_types(schema) or implied))
    if "null" in kinds and len(kinds) > 1:
        kinds.remove("null")
        schema["nullable"] = True
        schema |= {"enum": [each for each in values if each is not None]} if values else {}
    return schema | {"type": kinds[0] if len(kinds) == 1 else kinds} if kinds else schema


def _types(schema: Schema) -> list[str]:
    given = schema.get("type")
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]


def _size(schema: Any) -> int:
    return len(repr(schema))
