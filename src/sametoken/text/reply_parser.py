"""Splits a reply into thinking, content and tool calls as it grows. How it is cut into pieces changes nothing."""

import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .reply_format import ReplyFormat
from .tools.cursor import SPACE, Cursor, MismatchError, Reading
from .tools.reading import Call, CallReader, envelopes

_BARE_KEYS = ({"name", "parameters"}, {"name", "arguments"})
_LINE_BREAKS = re.compile("\n*")
_MAX_REREADS = 8  # no call starts in text that this many broken calls have run over, so the work stays linear

_Step: TypeAlias = Callable[[], "Reading[_Step | None]"]  # reads one section of a reply, and returns the next, if any


class ParsedText(NamedTuple):
    thinking: str
    content: str
    calls: list[Call]


class ReplyParser:
    """White space beside a tag belongs to the tag. What looks like a call and is none comes back as content."""

    def __init__(self, reply_format: ReplyFormat, prefix: str = "") -> None:
        """`prefix` is the start of the reply, which the client has already."""
        self._format, self._markup, self._calls = reply_format, reply_format.thinking.markup, reply_format.call_format
        self._reader = CallReader(self._calls, {each.name: each.parameters for each in reply_format.functions})
        self._may_call = bool(reply_format.functions) and not self._calls.is_bare
        self._silent_tags = list(filter(None, (self._markup.answer, self._markup.end_answer, *self._markup.others)))
        starts = [opening + call for opening in self._calls.openings for call in self._calls.calls if self._may_call]
        self._initials = "".join(sorted({each.lstrip()[0] for each in (*starts, *self._silent_tags)}))
        self._cursor, self._num_known, self._num_calls = Cursor(is_whole=False), len(prefix), 0
        self._broken_ends: list[int] = []  # how far each recent broken call was read
        self._new_thinking, self._new_content, self._new_calls = list[str](), list[str](), list[Call]()
        self._reading = self._reply()
        self.feed(prefix, is_last=False)

    def feed(self, text: str, *, is_last: bool) -> ParsedText:
        self._cursor.extend(text, is_whole=is_last)
        next(self._reading, None)
        parsed = ParsedText("".join(self._new_thinking), "".join(self._new_content), self._new_calls.copy())
        for new in (self._new_thinking, self._new_content, self._new_calls):
            new.clear()
        return parsed

    def _reply(self) -> Reading[None]:
        state = self._format.thinking.state
        is_thinking = state == "begun" or (state == "possible" and (yield from self._starts_with(self._markup.think)))
        step: _Step | None = self._thinking if is_thinking else self._answer
        while step:
            step = yield from step()

    def _thinking(self) -> Reading[_Step | None]:
        yield from self._skip_space()
        return (yield from self._pass_on(self._new_thinking, self._markup.end_think[:1], self._end_of_thought))

    def _end_of_thought(self) -> Reading[_Step | None]:
        if not (yield from self._cursor.has_exactly(self._markup.end_think)):
            return None
        yield from self._skip_space()
        return self._answer

    def _answer(self) -> Reading[_Step]:
        """An answer with a shape may hold anything, so only its start can be a tag."""
        start = self._cursor.position
        has_brace = yield from self._starts_with("{")
        self._cursor.go_back(start)
        if has_brace and self._format.functions and self._calls.is_bare:
            return self._bare_calls
        if not self._may_call and not self._silent_tags:
            return self._plain
        if not self._format.shape:
            return self._text
        return (yield from self._tag(then=self._plain)) or self._plain

    def _plain(self) -> Reading[None]:
        cursor = self._cursor
        while True:
            self._give(self._new_content, cursor.position, cursor.length)
            cursor.position = cursor.length
            if cursor.is_whole:
                return
            yield

    def _text(self) -> Reading[_Step | None]:
        return self._pass_on(self._new_content, self._initials, lambda: self._tag(then=self._text))

    def _tag(self, then: _Step) -> Reading[_Step | None]:
        """Passes a call or a tag, if one is next. `then` is the step after a tag that only stands in an answer."""
        cursor, markup = self._cursor, self._markup
        for tag in self._silent_tags:
            if (yield from cursor.has(tag)):
                yield from self._skip_space()
                return then
        if markup.answer and markup.think and (yield from cursor.has(markup.think)):  # it may think more than once
            return self._thinking
        if self._may_call and (yield from self._add_calls(self._reader.first)):
            yield from self._skip_space()
            return self._more_calls if self._calls.openings[0] else self._text
        return None

    def _more_calls(self) -> Reading[_Step]:
        while (yield from self._add_calls(self._reader.next)):
            yield from self._skip_space()
        yield from self._cursor.has(self._calls.closing, may_be_cut=True)
        yield from self._skip_space()
        return self._text

    def _bare_calls(self) -> Reading[_Step | None]:
        """With no tag, only a reply that holds nothing else is taken for calls."""

        def read(cursor: Cursor) -> Reading[list[Call]]:
            values, names = (yield from envelopes(cursor)), [function.name for function in self._format.functions]
            if not all(each.get("name") in names and each.keys() - {"type"} in _BARE_KEYS for each in values):
                raise MismatchError
            yield from cursor.expect_end()
            return list(map(self._reader.from_envelope, values))

        return None if (yield from self._add_calls(read)) else self._plain

    def _add_calls(self, read: Callable[[Cursor], Reading[list[Call]]]) -> Reading[bool]:
        cursor = self._cursor
        start = cursor.reach = cursor.position
        self._broken_ends = [end for end in self._broken_ends if end > start]
        if len(self._broken_ends) >= _MAX_REREADS:
            return False
        try:
            calls = yield from read(cursor)
        except MismatchError:
            cursor.go_back(start)
            self._broken_ends.append(cursor.reach)
            return False
        self._new_calls += calls if self._format.may_call_several else calls[: max(1 - self._num_calls, 0)]
        self._num_calls += len(calls)
        return True

    def _pass_on(
        self, new: list[str], initials: str, read_tag: Callable[[], Reading[_Step | None]]
    ) -> Reading[_Step | None]:
        """Gives out text up to a tag, which starts with one of `initials`. White space waits for what follows it."""
        cursor, others = self._cursor, re.compile(f"[^{re.escape(initials)}]*" if initials else "")
        given = cursor.position
        while True:
            start = cursor.position
            if text := cursor.take(others).rstrip():
                given = self._give(new, given, start + len(text))
            if cursor.position == cursor.length:
                if cursor.is_whole:
                    self._give(new, given, cursor.length)
                    return None
                yield
            elif step := (yield from read_tag()):
                return step
            elif not (yield from cursor.character()).isspace():
                given = self._give(new, given, cursor.position)

    def _give(self, new: list[str], start: int, end: int) -> int:
        """Gives out what the client does not have of this stretch, and returns its end."""
        new.append(self._cursor.text(max(start, self._num_known), end))
        return end

    def _starts_with(self, tag: str) -> Reading[bool]:
        """Passes it if it is next but for white space."""
        start = self._cursor.position
        yield from self._cursor.skip()
        if not (is_found := (yield from self._cursor.has_exactly(tag))):
            self._cursor.go_back(start)
        return is_found

    def _skip_space(self) -> Reading[None]:
        """After a tag."""
        return self._cursor.skip(_LINE_BREAKS if self._format.keeps_spaces else SPACE)


def reply_error(reply_format: ReplyFormat, reply: str) -> str | None:
    """Why a whole reply does not keep to its schemas, if it does not."""
    from ..sampling.schema_check import validation_error  # slow to import

    parsed = ReplyParser(reply_format).feed(reply, is_last=True)
    for call in parsed.calls:
        schemas = [reply_format.arguments_schema(each) for each in reply_format.functions if each.name == call.name]
        if all(errors := [validation_error(call.arguments, schema) for schema in schemas]) and errors:
            return f"in the call to {call.name}, {errors[0]}"
    if parsed.calls:
        return None
    if reply_format.must_call:
        return "the output stopped before it had made a whole call"
    return reply_format.shape.validation_error(parsed.content) if reply_format.shape else None
