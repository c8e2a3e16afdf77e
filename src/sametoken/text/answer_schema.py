"""Shows the model the JSON schema of its answer, if that says something that a grammar cannot enforce."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .chat import Message

_INSTRUCTION = "Give your answer as JSON that fits this schema:\n"
_DATA_KEYWORDS = ("const", "default", "enum", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def with_schema(messages: Sequence[Message], schema: Mapping[str, Any] | None) -> list[Message]:
    """The messages, which change only if the schema has a description.

    It goes before the first user message's text. Every template shows that, where some refuse a system message, and
    others would leave their own out. Requests with one schema then share it in the prefix cache.
    """
    shown = list(messages)
    if schema and _has_description(schema):
        text, roles = _INSTRUCTION + json.dumps(schema, ensure_ascii=False), [each["role"] for each in shown]
        if "user" in roles:
            asking = shown[index := roles.index("user")]
            shown[index] = {**asking, "content": f"{text}\n\n{asking['content'] or ''}"}
        else:
            shown.insert(int(roles[0] == "system"), {"role": "user", "content": text})
    return shown


def _has_description(schema: Mapping[str, Any]) -> bool:
    """A property that is called "description" is none, nor is such a key in a default value."""
    unread: list[Any] = [schema]
    while unread:
        if isinstance(each := unread.pop(), list):
            unread += each
        elif isinstance(each, Mapping):
            if isinstance(text := each.get("description"), str) and text.strip():
                return True
            for key, value in each.items():
                if key not in _DATA_KEYWORDS:
                    unread += value.values() if key in _NAMING_KEYWORDS and isinstance(value, Mapping) else [value]
    return False
