"""What a checkpoint's `response_template`, which transformers parses replies by, says of its formats."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ..thinking import MARKUPS, Markup
from .formats import FORMATS, OBJECT, PYTHON, CallFormat
from .history import THOUGHT_KEYS
from .writing import write_calls

_VALUE = "probe"
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, re.error)


def described_formats(template: Any) -> list[CallFormat]:
    """The known ones whose calls it would parse, or else a new one if it describes JSON between two tags."""
    with contextlib.suppress(*_MALFORMED):
        field = template["fields"]["tool_calls"]
        if known := [each for each in FORMATS if _parses(field, write_calls(each, [("f", {"key": _VALUE})]), each)]:
            return known
        opening, closing = _literal(field, "open"), _literal(field, "close")
        wraps_whole = field.get("transform", {}).get("function", "{content}") == "{content}"
        if opening and field["content"] == "json" and wraps_whole and not field.get("content_args"):
            return [CallFormat(name="the checkpoint's own", calls=(opening + OBJECT + closing,))]
    return []


def described_markup(template: Any) -> Markup | None:
    with contextlib.suppress(*_MALFORMED):
        field: Any = next(filter(None, map(template["fields"].get, THOUGHT_KEYS)), {})
        think, end_think = _literal(field, "open").strip(), _literal(field, "close").strip()
        if think and end_think:
            return next((each for each in MARKUPS if each.think == think), Markup(think, end_think))
    return None


def _parses(field: Mapping[str, Any], text: str, call_format: CallFormat) -> bool:
    """The field may stand for a reply's calls, or for each of them."""
    if not (opened := re.search(_pattern(field, "open") or "(?!)", text, re.DOTALL)):
        return False
    closed = re.search(_pattern(field, "close") or "(?!)", text[opened.end() :], re.DOTALL)
    before, inner = text[: opened.start()], text[opened.end() :][: closed.start() if closed else None]
    after = text[opened.end() + closed.end() :] if closed else ""
    if before.strip() not in ("", call_format.openings[0].strip()) or after.strip() not in call_format.closing:
        return False
    kind, options = field.get("content"), field.get("content_args", {})
    if kind == "xml-inline":
        found = re.search(options["tag_pattern"], inner, re.DOTALL)
        return bool(found and found["value"].strip() == _VALUE)
    if kind != "json":
        return kind == "python-call-list" and bool(call_format.pairs and call_format.pairs.notation == PYTHON)
    if quotes := options.get("string_delims"):
        return any(start + _VALUE + end in inner for start, end in quotes)
    try:
        return isinstance(json.loads(inner), list) == bool(field.get("transform_each"))
    except ValueError:
        return False


def _literal(field: Mapping[str, Any], key: str) -> str:
    given = field.get(key, "")
    return str(given if isinstance(given, str) else given[0])


def _pattern(field: Mapping[str, Any], key: str) -> str:
    given = field.get(key, [])
    return str(field.get(f"{key}_pattern") or "|".join(map(re.escape, [given] if isinstance(given, str) else given)))
