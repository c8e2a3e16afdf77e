"""What the level of a sound says about it, with no model."""

import numpy as np
from numpy.typing import NDArray

from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW

SILENT_PEAK = 2e-4  # -74 dB: a few steps of 16-bit dither
_LONG_SILENCE, _LEAD_IN = SAMPLE_RATE, SAMPLE_RATE // 5
_SYLLABLE_ROWS, _SYLLABLE_RISE, _LEAST_SYLLABLES = 10, 20, 3  # within 0.2 s, by 13 dB
_LEAST_LOUD_ROWS, _LOUD_RANGE = 20, 100


def num_silent(samples: NDArray[np.float32]) -> int:
    """How many to skip at the start. The model fills a long silence with words of its own."""
    is_heard = np.abs(samples) >= SILENT_PEAK
    if not is_heard[first := int(is_heard.argmax())]:
        return len(samples)
    return (first - _LEAD_IN) // SAMPLES_PER_ROW * SAMPLES_PER_ROW if first >= _LONG_SILENCE else 0


def row_energies(samples: NDArray[np.float32]) -> NDArray[np.int64]:
    """Of each whole row of the encoder. They are integers, so that no order of summing matters."""
    rows = samples[: len(samples) // SAMPLES_PER_ROW * SAMPLES_PER_ROW].reshape(-1, SAMPLES_PER_ROW)
    return np.asarray(np.square(np.rint(rows.clip(-1, 1) * 2**23).astype(np.int64)).sum(axis=1))


def speech_like(samples: NDArray[np.float32]) -> tuple[int, int] | None:
    """The stretch in which its level rises and falls as in syllables, if it does. Drums may pass, but no hum."""
    if len(energies := row_energies(samples)) < _LEAST_LOUD_ROWS:
        return None
    is_loud = energies * _LOUD_RANGE > energies.max()
    lowest_before = np.lib.stride_tricks.sliding_window_view(energies, _SYLLABLE_ROWS).min(axis=1)
    has_risen = (energies[_SYLLABLE_ROWS - 1 :] > _SYLLABLE_RISE * lowest_before) & is_loud[_SYLLABLE_ROWS - 1 :]
    rises = np.flatnonzero(has_risen[1:] & ~has_risen[:-1])
    if len(rises) < _LEAST_SYLLABLES or is_loud.sum() < _LEAST_LOUD_ROWS:
        return None
    return int(rises[0]) * SAMPLES_PER_ROW, (int(np.flatnonzero(is_loud)[-1]) + 1) * SAMPLES_PER_ROW
