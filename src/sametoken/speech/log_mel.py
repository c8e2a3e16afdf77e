"""Whisper's log-mel features. The Fourier transform and the filters are matrix products on the backend's kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..backends.graph import Tracer
from ..backends.interface import Backend, FixedPass
from ..backends.ops import Param

SAMPLE_RATE = 16000
SAMPLES_PER_ROW = 320  # of the encoder's output
TOKENS_PER_SECOND = 3.5  # of ordinary speech
_HOP, _FRAME = 160, 400
_NUM_BINS = _FRAME // 2 + 1
_RANGE = 8.0  # decades of power below the window's peak


@dataclass(frozen=True)
class LogMel:
    """The `FeatureExtractor` of an encoder with this input shape."""

    num_frames: int
    num_mel_bins: int

    def compile(self, backend: Backend) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
        # Each filter is there twice, so it adds the squares of the real and the imaginary parts.
        matrices = {"fourier": _fourier_matrix(), "filters": np.tile(_filters(self.num_mel_bins), 2)}
        weights = {
            Param(name, matrix.shape): backend.load_matrix([matrix.astype(np.float32)], bits=32)
            for name, matrix in matrices.items()
        }
        (fourier, filters), graph = weights, Tracer()
        squares = graph.activate(graph.linear(graph.input(self.num_frames, _FRAME), fourier), "square")
        logs = graph.activate(graph.linear(squares, filters), "log10")
        return functools.partial(self._features, backend.compile_fixed(graph.finish(logs=logs), weights))

    def _features(self, run: FixedPass, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """[frame, mel bin] for at most one window of samples, padded with silence. NumPy's part is exact everywhere."""
        num_samples = self.num_frames * _HOP
        padded = np.pad(np.pad(samples, (0, num_samples - len(samples))), _FRAME // 2, "reflect")
        logs = run(np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[:num_samples:_HOP])["logs"]
        return np.asarray((np.maximum(logs, logs.max() - _RANGE) + 4) / 4)


def _fourier_matrix() -> NDArray[np.float64]:
    """The cosines, then the sines, under a Hann window."""
    angles, times = 2 * np.pi / _FRAME * np.arange(_FRAME), np.arange(_FRAME)
    steps = np.outer(np.arange(_NUM_BINS), times) % _FRAME
    return np.asarray(np.concatenate([np.cos(angles)[steps], np.sin(angles)[steps]]) * np.sin(angles / 2) ** 2)


def _filters(num_mel_bins: int) -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels at 1 kHz and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / growth, num_mel_bins + 2)[:, None]
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    edges[-1] = SAMPLE_RATE / 2  # exactly, or a maths library's last bit would decide the last bin's weight
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.arange(_NUM_BINS) * SAMPLE_RATE / _FRAME
    slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return np.asarray(np.maximum(slopes, 0) * 2 / (high - low))
