"""How a model marks its thinking and its tool calls, and where its answer begins."""

from typing import Literal

THINK, END_THINK, CALL, END_CALL = MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

Thinking = Literal["none", "possible", "begun"]


def thinking_after(prompt: str, template: str, reply_prefix: str = "") -> tuple[Thinking, str]:
    """The state in which a prompt leaves the reply, and what it already holds of the thought or the answer."""
    before, start = prompt.removesuffix(reply_prefix).rstrip(), reply_prefix.lstrip()
    if start.startswith(THINK) and END_THINK in template:
        return "begun", start.removeprefix(THINK)
    if before.endswith(THINK):
        return "begun", reply_prefix
    return "possible" if END_THINK in template and not start and not before.endswith(END_THINK) else "none", start


class AnswerFinder:
    """Splits a growing reply into what comes before its answer, and the answer."""

    def __init__(self, thinking: Thinking) -> None:
        self._state: str = thinking
        self.held = ""  # not yet known to be either
        self._recent = ""

    def feed(self, text: str) -> tuple[str, str]:
        text, self.held, end = self.held + text, "", 0
        if self._state == "possible":
            if text.lstrip().startswith(THINK):
                self._state = "begun"
            elif THINK.startswith(text.lstrip()):
                self.held, text = text, ""
            else:
                self._state = "none"
        if self._state == "begun":
            seen = self._recent + text
            self._recent, end = seen[-len(END_THINK) :], len(text)
            if END_THINK in seen:
                self._state, end = "ended", len(text) - len(seen.partition(END_THINK)[2])
        if self._state == "ended":  # the white space after the mark belongs to it
            end = len(text) - len(text[end:].lstrip())
            self._state = "none" if text[end:] else "ended"
        return text[:end], text[end:]
