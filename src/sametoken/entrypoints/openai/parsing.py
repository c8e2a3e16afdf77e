"""Splits a reply into thinking, content and tool calls as it grows. How it is cut into pieces changes nothing."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...sampling.schema_check import misfit
from ...text.thinking import CALL, END_CALL, END_THINK, THINK
from .markup import ReplyFormat
from .protocol import finite_number

_BARE_KEYS = ({"name", "parameters"}, {"name", "arguments"})


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Parts:
    thinking: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    """White space beside a mark belongs to the mark. What looks like a call and is none comes back as content."""

    def __init__(self, reply_format: ReplyFormat, prefix: str = "") -> None:
        """`prefix` is the start of the reply, which the client has already."""
        self._format, self._held, self._num_calls = reply_format, "", 0
        self._step = {"none": self._answer, "possible": self._opening, "begun": self._thinking}[reply_format.thinking]
        self._skips_space = reply_format.thinking == "begun"
        self._parts, self._is_last = Parts(), False
        self._known = ""
        self.feed(prefix, is_last=False)
        self._known = self._held

    def feed(self, text: str, *, is_last: bool) -> Parts:
        self._held, self._parts, self._is_last = self._held + text, Parts(), is_last
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            if not self._held or not self._step():
                return self._without_known(self._parts)

    def _without_known(self, parts: Parts) -> Parts:
        """The end of the prefix was held back, to see whether it becomes a mark or a call."""
        known = self._known
        if known and parts != Parts():
            self._known = ""
            if parts.thinking:
                parts.thinking = parts.thinking.removeprefix(known)
            else:
                parts.content = parts.content.removeprefix(known)
        return parts

    # Each step returns whether it has moved on to another.

    def _opening(self) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._step, self._skips_space = start.removeprefix(THINK), self._thinking, True
        elif self._is_last or not THINK.startswith(start):
            self._step = self._answer
        return self._step != self._opening

    def _thinking(self) -> bool:
        text, is_found = self._take_until(END_THINK)
        self._parts.thinking += text
        if is_found:
            self._held, self._step, self._skips_space = self._held.partition(END_THINK)[2], self._answer, True
        return is_found

    def _answer(self) -> bool:
        reply_format, start = self._format, self._held.lstrip()
        if not start and not self._is_last:
            return False
        if not reply_format.functions or (
            reply_format.schema is not None and reply_format.style == "tagged" and start[:1] != CALL[0]
        ):
            self._step = self._plain
        elif reply_format.style == "tagged":
            self._step = self._before_call
        else:
            self._step = self._bare_calls if start.startswith("{") else self._plain
        return True

    def _plain(self) -> bool:
        self._parts.content, self._held = self._parts.content + self._held, ""
        return False

    def _before_call(self) -> bool:
        text, is_found = self._take_until(CALL)
        self._parts.content += text
        self._step = self._tagged_call if is_found else self._before_call
        return is_found

    def _tagged_call(self) -> bool:
        values, rest = _leading_objects(self._held.partition(CALL)[2])
        is_closed = rest.startswith(END_CALL) or (self._is_last and END_CALL.startswith(rest))
        if is_closed and self._add_calls(values):
            self._held, self._step, self._skips_space = rest[len(END_CALL) :], self._before_call, True
            return True
        if self._is_last:  # only now is it sure not to become a call
            before, mark, self._held = self._held.partition(CALL)
            self._parts.content, self._step = self._parts.content + before + mark, self._before_call
        return self._is_last

    def _bare_calls(self) -> bool:
        if not self._is_last:
            return False
        values, rest = _leading_objects(self._held)
        names = [function.name for function in self._format.functions]
        look_right = (value.get("name") in names and value.keys() - {"type"} in _BARE_KEYS for value in values)
        is_calls = not rest and all(look_right) and self._add_calls(values)
        return False if is_calls else self._plain()

    def _add_calls(self, values: list[dict[str, Any]]) -> bool:
        pairs = [(value.get("name"), value.get("arguments", value.get("parameters", {}))) for value in values]
        if not pairs or not all(isinstance(name, str) and isinstance(given, dict | str) for name, given in pairs):
            return False
        for name, given in pairs:
            if self._format.may_call_several or not self._num_calls:
                arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
                self._parts.calls.append(Call(str(name), arguments))
            self._num_calls += 1
        return True

    def _take_until(self, mark: str) -> tuple[str, bool]:
        """The text that is sure to come before the mark and the space in front of it, and whether the mark is there."""
        held, is_found = self._held, mark in self._held
        if is_found or not self._is_last:
            starts = range(max(len(held) - len(mark), 0), len(held) + 1)
            end = held.index(mark) if is_found else next(i for i in starts if mark.startswith(held[i:]))
            held = held[:end].rstrip()
        self._held = self._held[len(held) :]
        return held, is_found


def reply_misfit(reply_format: ReplyFormat, reply: str) -> str | None:
    """Why a whole reply does not keep to its schemas, if it does not."""
    parts = ReplyParser(reply_format).feed(reply, is_last=True)
    for call in parts.calls:
        schemas = [reply_format.arguments_schema(each) for each in reply_format.functions if each.name == call.name]
        if all(errors := [misfit(call.arguments, schema) for schema in schemas]) and errors:
            return f"in the call to {call.name}, {errors[0]}"
    if parts.calls:
        return None
    if reply_format.must_call:
        return "the output stopped before it had made a whole call"
    return None if reply_format.schema is None else misfit(parts.content, reply_format.schema)


def _leading_objects(text: str) -> tuple[list[dict[str, Any]], str]:
    values, decoder = [], json.JSONDecoder(parse_float=finite_number, parse_constant=finite_number)
    while (text := re.sub(r"^[\s;]+", "", text)).startswith("{"):
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            break
        values.append(value)
        text = text[end:]
    return values, text
