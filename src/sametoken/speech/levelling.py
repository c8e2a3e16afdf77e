"""Raises faint sound to a level that the detector and the model can hear. Louder sound keeps its very samples.

NumPy only compares, and rounds single operations, so the result is the same on every CPU.
"""

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_STEP, _REACH = 512, 16  # samples that share a gain, and the steps on either side whose peak decides it
CONTEXT = (_REACH + 1) * _STEP
"""A sample's gain depends on no sound that is further away."""
_LOUD_ENOUGH = np.float32(0.05)  # a peak of -26 dB. The detector starts to lose words at about -40
_TARGET = np.float32(0.2)
_FAINTEST_PEAK = np.float32(1e-7)
_NEGLIGIBLE = np.float32(1e-20)  # subnormal numbers count as zero in some floating-point modes
_RAMP = np.arange(_STEP, dtype=np.float32) / _STEP


def levelled(samples: _Floats) -> _Floats:
    """All faint sound is raised, the noise in long pauses too."""
    return _amplified(samples, _gains(samples))


def with_speech_levelled(samples: _Floats, find_speech: Callable[[int, _Floats], tuple[int, int] | None]) -> _Floats:
    """A faint stretch is raised only if it holds speech, and its pauses no further than that speech.

    `find_speech` is given a stretch's start and its levelled samples, and returns where in `samples` the speech is.
    """
    gains = _gains(samples)
    edges, loud = np.flatnonzero(np.diff(gains > 1, prepend=False, append=False)).tolist(), _amplified(samples, gains)
    for first, last in itertools.islice(itertools.pairwise(edges), 0, None, 2):
        found = find_speech(first * _STEP, loud[first * _STEP : last * _STEP])
        spoken = np.sort(gains[found[0] // _STEP : -(-found[1] // _STEP)]) if found else ()
        gains[first:last] = np.minimum(gains[first:last], spoken[len(spoken) // 2] if len(spoken) else 1)
    return _amplified(samples, gains)


def _gains(samples: _Floats) -> _Floats:
    """One for each step. It grows smoothly from 1, and brings peaks of -38 dB or less to the target."""
    peaks = np.maximum.reduceat(np.abs(samples), np.arange(0, len(samples), _STEP))
    nearby = np.lib.stride_tricks.sliding_window_view(np.pad(peaks, _REACH), 2 * _REACH + 1).max(axis=1)
    nearby = nearby.clip(_FAINTEST_PEAK, _LOUD_ENOUGH)
    return np.asarray(np.minimum(np.square(_LOUD_ENOUGH / nearby), _TARGET / nearby))


def _amplified(samples: _Floats, gains: _Floats) -> _Floats:
    """The gain changes gradually, since a jump would be a click."""
    if (gains == 1).all():
        return samples
    padded = np.pad(gains, 1, "edge")
    at_edges = np.minimum(padded[:-1], padded[1:])[:, None]
    curve = (at_edges[:-1] + np.diff(at_edges, axis=0) * _RAMP).ravel()[: len(samples)]
    return np.asarray(np.where(np.abs(samples) < _NEGLIGIBLE, np.float32(0), samples) * curve)
