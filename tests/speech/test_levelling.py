import numpy as np
import pytest

from sametoken.speech.levelling import CONTEXT, levelled, with_speech_levelled
from tests.support.whisper import RATE, at_peak, hiss


def test_loud_sound_and_its_short_pauses_keep_their_samples():
    samples = np.concatenate([hiss(1, -20), hiss(0.9, -70), hiss(1, -20)])
    assert np.array_equal(levelled(samples), samples)


@pytest.mark.parametrize("decibels", [-40, -76, -120])
def test_faint_sound_reaches_one_level_and_no_sample_exceeds_it(decibels):
    samples = levelled(np.concatenate([np.zeros(RATE, np.float32), at_peak(hiss(3, 0), decibels)]))
    assert (np.abs(samples).max(), samples[:RATE].any()) == (pytest.approx(0.2, rel=0.05), False)


def test_a_block_with_its_context_is_levelled_as_within_the_whole():
    samples = hiss(8, 0) * np.repeat(np.float32([1e-4, 1e-2, 0.1, 1e-3]), 2 * RATE)
    for start in range(CONTEXT, len(samples) - 2 * CONTEXT, CONTEXT):
        part = levelled(samples[start - CONTEXT : start + 2 * CONTEXT])[CONTEXT:-CONTEXT]
        assert np.array_equal(part, levelled(samples)[start : start + CONTEXT])


def test_only_a_stretch_with_speech_is_raised_and_its_pause_no_further_than_the_speech():
    samples = np.concatenate([hiss(3, -60), hiss(3, -90), hiss(1, -10), hiss(3, -60)])
    gains = with_speech_levelled(samples, lambda start, _: None if start else (0, 2 * RATE)) / samples
    assert gains[4 * RATE] == pytest.approx(gains[RATE], rel=0.2)
    assert (gains[RATE] > 30, set(gains[6 * RATE :].tolist())) == (True, {1})
