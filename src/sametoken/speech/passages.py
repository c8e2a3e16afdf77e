"""The parts of a recording that are transcribed apart: all of it, or its speech in windows that are cut at pauses."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .clip import Clip
from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW
from .loudness import row_energies, speech_like
from .silero import FRAME
from .voice import LONG_GAP, Frame, median_peak, samples_of, speech_frames

_SHORTEST_WORD, _PAUSE, _SHORTEST_PHRASE = 3, 8, 40  # in frames, of which a second has 31
_CERTAIN, _LEAST_CERTAIN = 0.98, 4  # one clear word has this many such frames, and the first notes of a tune do not
_PAUSE_DROP = 3  # a clear pause is 10 dB below the median peak of the frames
_USUAL_WORD = SAMPLE_RATE // 3
_EXCERPT = 5 * SAMPLE_RATE  # Whisper tells so little music from speech, but not a whole window of it
_GLIMPSE = 31  # in frames
_LONG_PAUSE_ROWS = 25  # half a second
LEAST_UNHEARD, _LEAST_UNHEARD_VOICE = 3 * SAMPLE_RATE, SAMPLE_RATE


class Passage:
    """A whole recording. Places in it are counted in samples."""

    def __init__(self, clip: Clip) -> None:
        self.clip = clip
        self.last_segment_start = 0
        """A segment that starts before this surely has words, and no window's end cuts it."""
        self.is_brief = False
        """Whether the detector heard no more than a word or two at a time."""
        self.is_weak = False
        """Whether it was not certain even of those."""
        self.is_doubtful = False
        """Whether it took none of it for speech."""
        self.is_drowned = False
        """Whether it is loud sound in which the detector only glimpsed a voice."""
        self.excerpts: list[slice] = []
        """If there are any, it is transcribed only if the model hears speech in one of them."""

    def in_recording(self, start: int, end: int) -> tuple[int, int]:
        return start, end

    def word_in_recording(self, start: int, end: int, letters_end: int, starts_phrase: bool) -> tuple[int, int]:
        """From `letters_end` on, it has only punctuation."""
        return start, end

    def gap_between(self, earlier: int, later: int) -> int:
        """How much was removed between two places of the recording."""
        return 0

    def speech_in(self, start: int, samples: NDArray[np.float32]) -> tuple[int, int] | None:
        """Where these samples, which got no text, probably hold words."""
        for margin in (0, SAMPLE_RATE) if len(samples) >= LEAST_UNHEARD or not start else ():
            if found := speech_like(samples[margin : len(samples) - margin]):  # a loud neighbour's edge would mask it
                return start + margin + found[0], start + margin + found[1]
        return None

    def pause_in(self, start: int, samples: NDArray[np.float32]) -> int:
        """The middle of the clearest pause within these samples."""
        if not len(energies := row_energies(samples)):
            return start
        return start + _middle_of_least(energies, _LONG_PAUSE_ROWS) * SAMPLES_PER_ROW


class SplicedPassage(Passage):
    """Frames of speech, end to end."""

    def __init__(self, frames: Sequence[Frame], name: str) -> None:
        super().__init__(Clip(samples_of(frames), name))
        self._starts = np.array([each.start for each in frames])
        self._is_voice = np.array([each.is_voice for each in frames])
        self._is_doubtful = np.array([each.is_doubtful for each in frames])
        self._removed = self._starts - FRAME * np.arange(len(frames))  # before each frame
        voice = np.flatnonzero(self._is_voice)[: -_LEAST_UNHEARD_VOICE // FRAME]
        self.last_segment_start = int(voice.max(initial=0)) * FRAME
        self._percents = np.array([round(100 * each.probability) for each in frames])
        self.is_brief = all(map(_is_brief, _stretches(frames)))
        self.is_weak = all(map(_is_weak, _stretches(frames)))
        self.is_doubtful = bool(self._is_doubtful.all())
        self.is_drowned = frames[0].is_drowned
        if self.is_drowned:
            start = max(_middle_of_least(-self._percents, _GLIMPSE) - _GLIMPSE, 0) * FRAME
            self.excerpts = [slice(start, start + _EXCERPT)]
        elif self.is_doubtful and (size := len(frames) * FRAME) > _EXCERPT:
            starts = [*range(0, size - _EXCERPT, _EXCERPT), size - _EXCERPT]
            self.excerpts = [slice(start, start + _EXCERPT) for start in starts]

    def in_recording(self, start: int, end: int) -> tuple[int, int]:
        frames = self._frames(start, end)
        return start + int(self._removed[frames[0]]), end + int(self._removed[frames[-1]])

    def word_in_recording(self, start: int, end: int, letters_end: int, starts_phrase: bool) -> tuple[int, int]:
        """A word takes in the pause before it, and its punctuation the one after. It keeps one stretch of voice."""
        if starts_phrase:  # a short one may end before the detector has noticed the voice
            removed = self._removed[self._frames(start, letters_end)[-1]]
            start = max(start, int(np.searchsorted(self._removed, removed)) * FRAME)
            if self._is_doubtful[self._frames(start, letters_end)].sum() * FRAME >= LONG_GAP:
                start = max(start, letters_end - _USUAL_WORD)
        frames = self._frames(start, end)
        if len(voice := frames[self._is_voice[frames]]):
            runs = np.split(voice, np.flatnonzero(np.diff(self._starts[voice]) > _PAUSE * FRAME) + 1)
            spoken = [run for run in runs if (run * FRAME < letters_end).sum() >= _SHORTEST_WORD]
            frames = spoken[-1] if spoken else max(runs, key=len)
        elif self._removed[frames[0]] != self._removed[frames[-1]]:
            frames = frames[:1]
        return self.in_recording(max(start, int(frames[0]) * FRAME), min(end, (int(frames[-1]) + 1) * FRAME))

    def gap_between(self, earlier: int, later: int) -> int:
        first, last = np.searchsorted(self._starts, [earlier, later], "right") - 1
        return int(self._removed[last] - self._removed[first])

    def speech_in(self, start: int, samples: NDArray[np.float32]) -> tuple[int, int] | None:
        frames = self._frames(start, start + len(samples))
        voice = frames[self._is_voice[frames]]
        if len(voice) * FRAME < (_LEAST_UNHEARD_VOICE if start else 1):
            return None
        return max(start, int(voice[0]) * FRAME), min(start + len(samples), (int(voice[-1]) + 1) * FRAME)

    def pause_in(self, start: int, samples: NDArray[np.float32]) -> int:
        frames = self._frames(start, start + len(samples))
        if (gaps := np.diff(self._removed[frames])).any():
            return int(frames[gaps.argmax() + 1]) * FRAME
        return (
            int(frames[_middle_of_least(self._percents[frames], _LONG_PAUSE_ROWS * SAMPLES_PER_ROW // FRAME)]) * FRAME
        )

    def _frames(self, start: int, end: int) -> NDArray[np.intp]:
        """At least one."""
        first = min(start // FRAME, len(self._starts) - 1)
        return np.arange(first, max(first + 1, min(-(-end // FRAME), len(self._starts))))


def spliced_passages(clip: Clip, window_samples: int, joins_gaps: bool, amplifies: bool) -> Iterator[Passage]:
    """Each fits in one window. Weak stretches do not share one with clear speech, so the model judges them alone."""
    for frames in _windows(speech_frames(clip, amplifies), window_samples // FRAME, joins_gaps):
        for _, stretches in itertools.groupby(_stretches(frames), _is_weak):
            own = list(itertools.chain(*stretches))
            # A cut may leave the end of a pause by itself.
            if any(each.is_voice for each in own) or sum(each.is_doubtful for each in own) >= _SHORTEST_PHRASE:
                yield SplicedPassage(own, clip.name)


def _windows(frames: Iterator[Frame], most: int, joins_gaps: bool) -> Iterator[list[Frame]]:
    held = list[Frame]()
    for frame in frames:
        if held and _are_apart(held[-1], frame, joins_gaps):
            yield held
            held = []
        held.append(frame)
        if len(held) > most:
            yield held[: (cut := _best_cut(held))]
            held = held[cut:]
    yield held


def _are_apart(last: Frame, frame: Frame, joins_gaps: bool) -> bool:
    """Sound that may drown a voice shares a window with no other."""
    is_after_gap = frame.start - last.start > LONG_GAP
    return frame.is_drowned != last.is_drowned or (is_after_gap and (frame.is_drowned or not joins_gaps))


def _stretches(frames: Sequence[Frame]) -> Iterator[list[Frame]]:
    """The runs of frames between which no sound was removed."""
    for _, run in itertools.groupby(enumerate(frames), lambda pair: pair[1].start - pair[0] * FRAME):
        yield [frame for _, frame in run]


def _is_brief(stretch: Sequence[Frame]) -> bool:
    return sum(each.is_voice for each in stretch) < _SHORTEST_PHRASE


def _is_weak(stretch: Sequence[Frame]) -> bool:
    return _is_brief(stretch) and sum(each.probability >= _CERTAIN for each in stretch) < _LEAST_CERTAIN


def _middle_of_least(values: NDArray[np.int64], width: int) -> int:
    """The middle of the run of this width whose sum is least."""
    width = min(width, len(values))
    return int(np.lib.stride_tricks.sliding_window_view(values, width).sum(axis=1).argmin()) + width // 2


def _best_cut(frames: Sequence[Frame]) -> int:
    """In the later half: the last clear pause or place where sound was removed, or else the middle of the surest pause.

    The encoder takes as long for a short window as for a full one.
    """

    def around(values: list[int], at: int) -> list[int]:
        return values[max(at - _PAUSE // 2, 0) : at + _PAUSE // 2]

    places = range(len(frames) - 1, len(frames) // 2, -1)
    loud = median_peak(frames) / _PAUSE_DROP
    sounds = [int(each.is_voice or each.peak > loud) for each in frames] + [1]
    for at in places:
        if frames[at].start - frames[at - 1].start > FRAME or not any(around(sounds, at)):
            return at
    percents = [round(100 * each.probability) for each in frames] + [100] * _PAUSE
    return min(places, key=lambda at: sum(around(percents, at)))
