"""Which frames of a recording are kept as speech, given the detector's probabilities."""

import contextlib
import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .clip import Clip
from .levelling import CONTEXT, levelled
from .log_mel import SAMPLE_RATE
from .loudness import speech_like
from .silero import BLOCK_FRAMES, FRAME, VoiceDetector

LONG_GAP = SAMPLE_RATE  # a shorter one is not removed, and no segment spans so much removed sound
_STARTS, _GOES_ON = 0.5, 0.35  # Silero's own thresholds
_LEAST_SPEECH, _LEAD, _TRAIL, _LONGEST_UNSURE_GAP = 5, 8, 12, 125  # in frames, of which a second has 31
_MASKED_LEAD, _MASKING_DROP = 16, 3  # the detector notices a voice later in sound that is within 10 dB of it
_UNSURE = 0.1  # hiss and music reach it now and then, and a voice that the detector has lost does so often:
_UNSURE_SHARE, _UNSURE_SHARE_WITH_SYLLABLES = 0.4, 0.2
_COARSE_PEAK = 2.0**-10  # -60 dB, where 16 bits leave a voice so coarse that the detector may not know it
_LEAST_UNSURE, _LONGEST_CALM, _UNSURE_MARGIN = 16, 62, 40  # in frames
_DROWNING_PEAK = 0.02  # -34 dB. Fainter sound, such as a room's, hides no voice
_LEAST_GLIMPSES, _SHORTEST_DROWNED, _LONGEST_DROWNED = 3, 94, 930  # in frames


class Frame(NamedTuple):
    start: int  # in the recording
    samples: NDArray[np.float32]
    probability: float
    is_doubtful: bool = False  # whether it is kept only for the model to judge
    is_drowned: bool = False  # whether it is doubtful with next to no sign of a voice

    @property
    def is_voice(self) -> bool:
        return self.probability >= _GOES_ON and not self.is_drowned

    @property
    def peak(self) -> float:
        return float(np.abs(self.samples).max())


_Judged: TypeAlias = Iterator[tuple[bool, Frame]]  # each frame, after whether it is kept


def samples_of(frames: Sequence[Frame]) -> NDArray[np.float32]:
    return np.concatenate([each.samples for each in frames])


def median_peak(frames: Sequence[Frame]) -> float:
    return statistics.median(each.peak for each in frames)


def speech_frames(clip: Clip, amplifies: bool) -> Iterator[Frame]:
    """It reads the recording only as far as it must."""
    judged = _with_drowned(_with_doubtful(_with_gaps(_runs_of_speech(_frames(clip, amplifies)))))
    return (frame for is_kept, frame in judged if is_kept)


def _frames(clip: Clip, amplifies: bool) -> Iterator[Frame]:
    """The frames hold the recording's own samples, though the detector may have heard them levelled."""
    size, before = BLOCK_FRAMES * FRAME, np.zeros(CONTEXT, np.float32)
    with contextlib.closing(VoiceDetector()) as detector:
        while len(ahead := clip.peek(size + CONTEXT)):
            samples = ahead[:size]
            heard = levelled(np.concatenate([before, ahead]))[CONTEXT:][:size] if amplifies else samples
            start, probabilities, before = clip.position, detector.probabilities(heard), samples[-CONTEXT:]
            if amplifies and np.abs(samples).max() < _COARSE_PEAK and (found := speech_like(heard)):
                syllables = slice(found[0] // FRAME, found[1] // FRAME)
                probabilities[syllables] = [max(each, _UNSURE) for each in probabilities[syllables]]
            clip.advance(len(samples))
            for first, probability in zip(itertools.count(0, FRAME), probabilities):
                yield Frame(start + first, samples[first : first + FRAME].copy(), probability)


def _runs_of_speech(frames: Iterator[Frame]) -> _Judged:
    """Keeps each run of speech that is long enough, and a little before and after it."""
    undecided, run, num_trailing = deque[Frame](), 0, 0
    for frame in frames:
        undecided.append(frame)
        run = run + 1 if frame.probability >= (_GOES_ON if run else _STARTS) else 0
        num_trailing = _TRAIL if run >= _LEAST_SPEECH else num_trailing - 1
        if run == _LEAST_SPEECH and (earlier := list(undecided)[: -_LEAD - run]):
            is_masked = _MASKING_DROP * median_peak(earlier) > median_peak(list(undecided)[-run:])
            yield from ((is_masked, undecided.popleft()) for _ in earlier)
        while undecided and (num_trailing > 0 or len(undecided) > _MASKED_LEAD + _LEAD + run):
            yield num_trailing > 0, undecided.popleft()
    yield from ((False, frame) for frame in undecided)


def _with_gaps(judged: _Judged) -> _Judged:
    """Also keeps the gaps that are short, or probably lie within a sentence."""
    gap, follows_speech = list[Frame](), False
    for is_kept, frame in judged:
        if is_kept or len(gap) > _LONGEST_UNSURE_GAP:
            is_within = is_kept and follows_speech and _is_within_speech(gap)
            yield from ((is_within, each) for each in gap)
            gap, follows_speech = [], is_kept
        if is_kept:
            yield True, frame
        else:
            gap.append(frame)
    yield from ((False, each) for each in gap)


def _is_within_speech(gap: Sequence[Frame]) -> bool:
    """The detector loses an unusual voice for a second or two, in the middle of a sentence."""
    if len(gap) * FRAME < LONG_GAP:
        return True
    least = _UNSURE_SHARE_WITH_SYLLABLES if speech_like(samples_of(gap)) else _UNSURE_SHARE
    return len(gap) <= _LONGEST_UNSURE_GAP and sum(each.probability >= _UNSURE for each in gap) / len(gap) >= least


def _with_doubtful(judged: _Judged) -> _Judged:
    """Also keeps sound of which the detector is unsure again and again, as it is of speech under loud music."""
    undecided, num_unsure, num_calm = deque[tuple[bool, Frame]](), 0, 0
    for is_kept, frame in judged:
        undecided.append((is_kept, frame))
        is_unsure = not is_kept and frame.probability >= _UNSURE
        num_calm = 0 if is_unsure else num_calm + 1
        num_unsure = 0 if num_calm > _LONGEST_CALM else num_unsure + is_unsure
        keeps = num_unsure >= _LEAST_UNSURE and num_calm <= _UNSURE_MARGIN
        while undecided and (keeps or (not num_unsure and len(undecided) > _UNSURE_MARGIN)):
            was_kept, oldest = undecided.popleft()
            yield (True, oldest._replace(is_doubtful=True)) if keeps and not was_kept else (was_kept, oldest)
    yield from undecided


def _with_drowned(judged: _Judged) -> _Judged:
    """Also keeps loud sound after a glimpse of a voice, which is all that the detector gets of one far below music."""
    removed, has_glimpse = list[Frame](), False
    for is_kept, frame in judged:
        if is_kept or len(removed) == _LONGEST_DROWNED:
            yield from _drowned_or_removed(removed)
            removed, has_glimpse = [], is_kept
        if is_kept:
            yield True, frame
            continue
        removed.append(frame)
        has_glimpse = has_glimpse or frame.probability >= _UNSURE
        if not has_glimpse and len(removed) > _UNSURE_MARGIN:
            yield False, removed.pop(0)
    yield from _drowned_or_removed(removed)


def _drowned_or_removed(frames: Sequence[Frame]) -> _Judged:
    is_drowned = (
        len(frames) >= _SHORTEST_DROWNED
        and sum(each.probability >= _UNSURE for each in frames) >= _LEAST_GLIMPSES
        and median_peak(frames) >= _DROWNING_PEAK
    )
    return ((is_drowned, each._replace(is_doubtful=True, is_drowned=True)) for each in frames)
