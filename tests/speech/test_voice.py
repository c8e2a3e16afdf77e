"""What the voice detector's probabilities keep of a recording."""

import numpy as np
import pytest

from sametoken.speech import voice
from sametoken.speech.clip import Clip
from sametoken.speech.passages import spliced_passages
from sametoken.speech.silero import FRAME
from tests.support.whisper import RATE, hiss, speak

STORY = (
    "After her black van dropped her off at the fruit company, a visually identical van drove up to the building with "
    "a nearly identical escort vehicle. Both armored vehicles have raised roofs, tinted windows and New York plates. "
)
SURE = (2, 0.9)


def kept(samples):
    return list(voice.speech_frames(Clip(samples, "audio"), amplifies=True))


def script(monkeypatch, stretches):
    """Makes the detector give each probability for so many seconds. Returns the number of samples."""
    probabilities = [value for seconds, value in stretches for _ in range(round(seconds * RATE / FRAME))]
    values = iter(probabilities)
    monkeypatch.setattr(voice.VoiceDetector, "probabilities", lambda _, block: [next(values) for _ in block[::FRAME]])
    return len(probabilities) * FRAME


def test_a_voice_that_the_detector_keeps_losing_is_kept_whole():
    samples = speak(STORY * 3)
    frames = kept(samples)
    loud = {at for at in range(0, len(samples), FRAME) if np.abs(samples[at : at + FRAME]).max() > 0.02}
    assert sum(each.start in loud and not each.is_voice for each in frames) * FRAME > 3 * RATE
    assert loud <= {each.start for each in frames}


@pytest.mark.parametrize(
    ("sound", "stretches", "fate"),
    [
        ("hiss", [SURE, (1.5, 0), SURE], "kept"),
        ("hiss", [SURE, (3, 0), SURE], "removed"),
        ("hiss", [SURE, (3, 0.2), SURE], "kept"),
        ("hiss", [SURE, (6, 0.2), SURE], "doubtful"),
        ("hiss", [SURE, (0.6, 0.2), (3, 0), SURE], "removed"),
        ("loud hiss", [SURE, (3, 0), (0.1, 0.2), (3, 0), SURE], "doubtful"),
        ("loud hiss", [SURE, (6, 0), SURE], "removed"),
        ("speech", [SURE, (1.2, 0.2), (2.3, 0), SURE], "kept"),
        ("speech", [SURE, (6, 0.2), SURE], "doubtful"),
        ("speech", [(3, 0.2), SURE, (3, 0.2)], "doubtful"),
        ("speech", [SURE, (6, 0), SURE], "removed"),
    ],
)
def test_a_gap_is_kept_left_to_the_model_or_removed(monkeypatch, sound, stretches, fate):
    count = script(monkeypatch, stretches)
    frames = kept((speak(STORY) if sound == "speech" else hiss(12, -15 if sound == "loud hiss" else -30))[:count])
    is_whole, has_doubtful = len(frames) * FRAME == count, any(each.is_doubtful for each in frames)
    assert (is_whole, has_doubtful) == (fate != "removed", fate == "doubtful")


@pytest.mark.parametrize(("background", "lead"), [(-60, 0.25), (-20, 0.75)])
def test_more_is_kept_before_a_voice_that_starts_within_loud_sound(monkeypatch, background, lead):
    count = script(monkeypatch, [(4, 0), SURE])
    frames = kept(np.concatenate([hiss(4, background), hiss(2, -20)])[:count])
    assert 4 - frames[0].start / RATE == pytest.approx(lead, abs=0.05)


def test_a_weak_stretch_has_a_window_to_itself_and_a_clear_word_shares_one(monkeypatch):
    count = script(monkeypatch, [(0.3, 0.9), (5, 0), SURE, (5, 0), (0.3, 0.99), (5, 0), (2, 0.2)])
    passages = spliced_passages(Clip(hiss(20, -30)[:count], "audio"), 30 * RATE, True, True)
    assert [(each.is_weak, each.is_doubtful) for each in passages] == [(True, False), (False, False), (True, True)]


def test_windows_are_cut_at_their_last_pause():
    sentence = np.concatenate([speak("The quick brown fox jumps over the lazy dog."), np.zeros(RATE // 4, np.float32)])
    samples = np.tile(sentence, 20)
    *passages, _ = spliced_passages(Clip(samples, "audio"), 30 * RATE, True, True)
    assert len(passages) > 1
    for passage in passages:
        start, end = passage.in_recording(0, len(passage.clip.peek(1 << 30)))
        assert end - start > 30 * RATE - len(sentence)
        assert np.abs(samples[end - FRAME : end + FRAME]).max() < 0.02


def test_a_phrase_does_not_start_before_the_doubtful_sound_that_precedes_it(monkeypatch):
    count = script(monkeypatch, [SURE, (6, 0.2), SURE])
    (passage,) = spliced_passages(Clip(hiss(10, -30)[:count], "audio"), 30 * RATE, True, True)
    start, _ = passage.word_in_recording(RATE, 8 * RATE, 8 * RATE, starts_phrase=True)
    assert start / RATE == pytest.approx(7.8, abs=0.3)
