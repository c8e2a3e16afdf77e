"""Transcripts as text files."""

import html
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..errors import ArgumentError
from ..outputs import Segment, Transcript, Word
from ..utils import checks


class Layout(NamedTuple):
    """The most characters in a line of a subtitle, and lines in a cue. Either needs word times."""

    max_line_width: int | None = None
    max_line_count: int | None = None

    def checked(self, form: str, names: tuple[str, str] = ("max_line_width", "max_line_count")) -> "Layout":
        for name, value in zip(names, self, strict=True):
            if checks.optional_integer(name, value, 1) and form not in ("srt", "vtt"):
                raise ArgumentError(f"{name} is for the formats srt and vtt")
        if self.max_line_count and not self.max_line_width:
            raise ArgumentError(f"{names[1]} needs {names[0]}, without which a cue has one line")
        return self


class _Cue(NamedTuple):
    start: float
    end: float
    text: str


_BY_SEGMENT = Layout()


def as_text(transcript: Transcript, layout: Layout = _BY_SEGMENT) -> str:
    return "".join(f"{cue.text}\n" for cue in _cues(transcript, layout))


def as_srt(transcript: Transcript, layout: Layout = _BY_SEGMENT) -> str:
    numbered = enumerate(_cues(transcript, layout), 1)
    return "".join(f"{n}\n{_times(cue, ',')}\n{re.sub('-+>', '->', cue.text)}\n\n" for n, cue in numbered)


def as_vtt(transcript: Transcript, layout: Layout = _BY_SEGMENT) -> str:
    cues = (f"{_times(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _cues(transcript, layout))
    return "".join(["WEBVTT\n\n", *cues])


WRITERS: dict[str, Callable[[Transcript, Layout], str]] = {"txt": as_text, "srt": as_srt, "vtt": as_vtt}


def _cues(transcript: Transcript, layout: Layout) -> Iterator[_Cue]:
    for segment in transcript.segments:
        if layout.max_line_width and segment.words:
            yield from _split(segment, _lines(segment.words, layout.max_line_width), layout.max_line_count)
        else:
            yield _Cue(segment.start, segment.end, " ".join(segment.text.split()))


def _lines(words: list[Word], width: int) -> list[list[Word]]:
    """A word that is longer than a line has one to itself."""
    lines = [words[:1]]
    for word in words[1:]:
        lines[-1:] = [[*lines[-1], word]] if len(_text([*lines[-1], word])) <= width else [lines[-1], [word]]
    return lines


def _split(segment: Segment, lines: list[list[Word]], count: int | None) -> Iterator[_Cue]:
    """The cues stay within the segment, and each lasts until the next begins."""
    groups = [lines[first : first + (count or len(lines))] for first in range(0, len(lines), count or len(lines))]
    cuts = [min(max(group[0][0].start, segment.start), segment.end) for group in groups[1:]]
    for start, end, group in zip([segment.start, *cuts], [*cuts, segment.end], groups, strict=True):
        yield _Cue(start, end, "\n".join(map(_text, group)))


def _text(words: list[Word]) -> str:
    return " ".join("".join(each.word for each in words).split())


def _times(cue: _Cue, point: str) -> str:
    both = (divmod(round(1000 * seconds), 1000) for seconds in (cue.start, cue.end))
    return " --> ".join(f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}{point}{rest:03}" for s, rest in both)
