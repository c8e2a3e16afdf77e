"""Says where sound that is probably speech got no text, or may have got the wrong one."""

from collections.abc import Iterable

from ..outputs import Notice, NoticeReason
from .log_mel import SAMPLE_RATE

_JOINED_SECONDS = 3
_MESSAGES: dict[NoticeReason, str] = {
    "no_text": "sound like speech got no text from the model",
    "language": "the speech seems to be {}, and was taken for {}",
    "context": "the text and its prompt reached the model's limit on tokens, so later words are missing",
}


def notice(reason: NoticeReason, start: int, end: int, *details: str) -> Notice:
    """From one sample to another."""
    message = _MESSAGES[reason].format(*details)
    return Notice(start=start / SAMPLE_RATE, end=end / SAMPLE_RATE, reason=reason, message=message)


def joined(notices: Iterable[Notice]) -> tuple[Notice, ...]:
    """In order of time. Equal ones that nearly meet become one."""
    runs = list[Notice]()
    for each in sorted(notices, key=lambda each: (each.message, each.start)):
        if runs and runs[-1].message == each.message and each.start < runs[-1].end + _JOINED_SECONDS:
            last = runs.pop()
            each = Notice(start=last.start, end=max(last.end, each.end), reason=each.reason, message=each.message)
        runs.append(each)
    return tuple(sorted(runs, key=lambda each: each.start))


def describe(each: Notice) -> str:
    start, end = (f"{round(seconds) // 60}:{round(seconds) % 60:02}" for seconds in (each.start, each.end))
    return f"from {start} to {end}, {each.message}"
