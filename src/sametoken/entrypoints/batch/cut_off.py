"""Decides whether an output that reached a limit is a failed row."""

from collections.abc import Sequence
from typing import Any

from ...engine.request import EngineRequest
from ...engine.request_output import RequestOutput
from ...inputs import SHAPES
from ...text.reply_format import ReplyFormat
from ...text.tools.formats import CallFormat, atoms, pieces
from .tasks import Task

CUT_OFF = "cut_off"


def cut_off_error(line: int, task: Task, outputs: Sequence[RequestOutput]) -> dict[str, Any] | None:
    """A record's `error`. `constrained` says that the text is no value of the shape that was asked for."""
    for output in (each for each in outputs if each.finish_reason == "length"):
        constrained = is_constrained(request := output.request) or _has_begun_call(request.reply_format, output.text)
        if constrained or lacks_its_end(task, request):
            cause = "max_tokens" if len(output.tokens) == task.limit else "the default max_tokens or the context"
            message = f"the output was cut off by {cause}, after {len(output.tokens)} tokens"
            return {"line": line, "message": message, "code": CUT_OFF, "constrained": constrained}
    return None


def is_constrained(request: EngineRequest) -> bool:
    has_shape = any(getattr(request.params, name) is not None for name in SHAPES)
    return has_shape or bool(request.reply_format and request.reply_format.must_call)


def lacks_its_end(task: Task, request: EngineRequest) -> bool:
    """Whether the request is for a text with an end of its own, and has a limit that the user did not set."""
    has_end = request.reply_format is not None or request.encoder_input is not None
    return has_end and not request.params.ignore_eos and request.max_new_tokens != task.limit


def _has_begun_call(reply_format: ReplyFormat | None, text: str) -> bool:
    if not reply_format or not reply_format.functions:
        return False
    if reply_format.call_format.is_bare:
        return text.lstrip().startswith("{")
    for start in _starts(reply_format.call_format):
        _, tag, rest = text.rpartition(atoms(start)[0])
        if start in text or (tag and start.startswith((tag + rest).rstrip())):
            return True
    return False


def _starts(call_format: CallFormat) -> list[str]:
    """For each spelling of a call, the literal text that it begins with."""
    patterns = (
        call_format.spelled_out(opening + call) for opening in call_format.openings for call in call_format.calls
    )
    return [start for pattern in patterns if (start := pieces(pattern)[0].partition('{"')[0].strip())]
