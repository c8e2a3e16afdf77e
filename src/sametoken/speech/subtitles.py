"""Transcripts as text files."""

import html
from collections.abc import Callable

from ..outputs import Segment, Transcript


def as_text(transcript: Transcript) -> str:
    return "".join(f"{_one_line(segment)}\n" for segment in transcript.segments)


def as_srt(transcript: Transcript) -> str:
    numbered = enumerate(transcript.segments, 1)
    return "".join(f"{n}\n{_times(each, ',')}\n{_one_line(each).replace('-->', '->')}\n\n" for n, each in numbered)


def as_vtt(transcript: Transcript) -> str:
    cues = (f"{_times(each, '.')}\n{html.escape(_one_line(each), quote=False)}\n\n" for each in transcript.segments)
    return "".join(["WEBVTT\n\n", *cues])


WRITERS: dict[str, Callable[[Transcript], str]] = {"txt": as_text, "srt": as_srt, "vtt": as_vtt}


def _one_line(segment: Segment) -> str:
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    both = (divmod(round(1000 * seconds), 1000) for seconds in (segment.start, segment.end))
    return " --> ".join(f"{s // 3600:02}:{s // 60 % 60:02}:{s % 60:02}{point}{rest:03}" for s, rest in both)
