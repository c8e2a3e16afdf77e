"""Whisper's log-mel features. The Fourier transform and the filters are matrix products on the backend's kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend, BlockOps, Linear, Tensor

SAMPLE_RATE = 16000
SAMPLES_PER_ROW = 320  # of the encoder's output
_HOP, _FRAME = 160, 400
_NUM_BINS = _FRAME // 2 + 1
_RANGE = 8.0  # decades of power below the window's peak


class LogMel:
    def __init__(self, backend: Backend, num_bands: int, num_frames: int) -> None:
        self._num_frames = num_frames
        transform = Linear(backend.load_matrix([_fourier_matrix().astype(np.float32)], bits=32))
        # Each filter is there twice, so it adds the squares of the real and the imaginary parts.
        filters = Linear(backend.load_matrix([np.tile(_filters(num_bands), 2).astype(np.float32)], bits=32))

        def forward(ops: BlockOps, frames: Tensor) -> Tensor:
            return ops.activate(ops.linear(ops.activate(ops.linear(frames, transform), "square"), filters), "log10")

        self._run = backend.prepare_block(forward, (num_frames, _FRAME))

    def __call__(self, samples: NDArray[np.float32]) -> NDArray[Any]:
        """[frame, band] for at most one window of samples, which silence fills up. NumPy's part is exact everywhere."""
        padded = np.pad(np.pad(samples, (0, self._num_frames * _HOP - len(samples))), _FRAME // 2, "reflect")
        logs = self._run(np.lib.stride_tricks.sliding_window_view(padded, _FRAME)[: self._num_frames * _HOP : _HOP])
        return np.asarray((np.maximum(logs, logs.max() - _RANGE) + 4) / 4)


def _fourier_matrix() -> NDArray[np.float64]:
    """The cosines, then the sines, under a Hann window."""
    angles, times = 2 * np.pi / _FRAME * np.arange(_FRAME), np.arange(_FRAME)
    steps = np.outer(np.arange(_NUM_BINS), times) % _FRAME
    return np.asarray(np.concatenate([np.cos(angles)[steps], np.sin(angles)[steps]]) * np.sin(angles / 2) ** 2)


def _filters(num_bands: int) -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels at 1 kHz and logarithmic above."""
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2 / 1000) / growth, num_bands + 2)[:, None]
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(growth * (mels - 15)))
    edges[-1] = SAMPLE_RATE / 2  # exactly, or a maths library's last bit would decide the last bin's weight
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.arange(_NUM_BINS) * SAMPLE_RATE / _FRAME
    slopes = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    return np.asarray(np.maximum(slopes, 0) * 2 / (high - low))
