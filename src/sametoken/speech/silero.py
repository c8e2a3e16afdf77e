"""Silero's voice detector, on the CPU backend's kernels, so that its decisions are the same on every CPU.

The weights are read from its makers' package, which is never imported.
"""

import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..backends.devices import create_backend
from ..backends.graph import Tracer
from ..backends.ops import Param, Tensor
from ..errors import ModelError
from ..utils.extras import require_extra

FRAME, BLOCK_FRAMES = 512, 256  # samples for one probability, and the most frames in one call
_FILE, _VERSION = "silero_vad/data/silero_vad_16k.safetensors", "6.3"
_SHA256 = "64cf7fecff23d5f1c4053940a94290b21959efae78b32b6e535f69758591797d"
_CONTEXT, _SPECTRUM_SAMPLES, _HOP, _NUM_SPECTRA, _STATE = 64, 256, 128, 4, 128
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


@functools.cache
def load_weights() -> Mapping[str, NDArray[np.float32]]:
    require_extra("voice detection", "audio", "silero_vad")
    path = Path(str(importlib.metadata.distribution("silero-vad").locate_file(_FILE)))
    if not path.exists() or hashlib.sha256(data := path.read_bytes()).hexdigest() != _SHA256:
        raise ModelError(f"voice detection needs silero-vad {_VERSION}, since other weights would change transcripts")
    weights, length = safetensors.numpy.load(data), _NUM_SPECTRA
    for name, stride in _STRIDES.items():
        weights[f"{name}.weight"] = _as_matrix(weights[f"{name}.weight"], length, stride)
        length = -(-length // stride)
        weights[f"{name}.bias"] = np.tile(weights[f"{name}.bias"], length)
    return {name: each.reshape(len(each), -1) if each.ndim > 1 else each for name, each in weights.items()}


def _as_matrix(taps: NDArray[np.float32], length: int, stride: int) -> NDArray[np.float32]:
    """A convolution of width 3, over the few spectra of one frame laid side by side."""
    centers, (num_outputs, num_inputs, _) = range(0, length, stride), taps.shape
    matrix = np.zeros((len(centers), num_outputs, length + 2, num_inputs), np.float32)
    for index, center in enumerate(centers):
        matrix[index, :, center : center + 3] = taps.transpose(0, 2, 1)
    return matrix[:, :, 1:-1].reshape(len(centers) * num_outputs, -1)


class VoiceDetector:
    """For one recording, from its start."""

    def __init__(self) -> None:
        self._backend, self._weights = create_backend("cpu", threads=1), dict[Param, Any]()
        self.close = self._backend.close
        self._context, self._state = np.zeros(_CONTEXT, np.float32), np.zeros(2 * _STATE, np.float32)
        traced = (self._spectra, self._gates, self._lstm_step, self._decision)
        graphs = [graph.finish(y=trace(graph)) for trace, graph in ((each, Tracer()) for each in traced)]
        self._passes = [self._backend.compile_fixed(graph, self._weights) for graph in graphs]

    def probabilities(self, samples: NDArray[np.float32]) -> list[float]:
        """Of speech, in each frame of the next block. Only the last block may be short."""
        spectra, gates, lstm_step, decision = self._passes
        padded = np.concatenate([self._context, np.pad(samples, (0, BLOCK_FRAMES * FRAME - len(samples)))])
        frames = np.pad(_slices(padded, _CONTEXT + FRAME, FRAME), ((0, 0), (0, _CONTEXT)), "reflect")
        squares = spectra(_slices(frames, _SPECTRUM_SAMPLES, _HOP).reshape(-1, _SPECTRUM_SAMPLES))["y"]
        inputs = gates(np.sqrt(np.add(*np.hsplit(squares, 2))).reshape(BLOCK_FRAMES, -1))["y"]
        self._context, count = padded[-_CONTEXT:], -(-len(samples) // FRAME)
        hidden = np.zeros((BLOCK_FRAMES, _STATE), np.float32)
        for index in range(count):
            self._state = lstm_step(np.concatenate([inputs[index], self._state]))["y"][0]
            hidden[index] = self._state[:_STATE]
        return list(decision(hidden)["y"][:count, 0].tolist())

    def _spectra(self, graph: Tracer) -> Tensor:
        x = graph.input(BLOCK_FRAMES * _NUM_SPECTRA, _SPECTRUM_SAMPLES)
        return graph.activate(graph.linear(x, self._param("stft_conv.weight")), "square")

    def _gates(self, graph: Tracer) -> Tensor:
        x = graph.input(BLOCK_FRAMES, _NUM_SPECTRA * (_SPECTRUM_SAMPLES // 2 + 1))
        for name in _STRIDES:
            x = graph.activate(self._linear(graph, x, name), "relu")
        return self._linear(graph, x, "lstm_cell", "_ih")

    def _lstm_step(self, graph: Tracer) -> Tensor:
        inputs, hidden, cell = graph.split(graph.input(1, 6 * _STATE), [4 * _STATE, _STATE, _STATE])
        gates = graph.add(inputs, self._linear(graph, hidden, "lstm_cell", "_hh"))
        admit, keep, new, show = graph.split(gates, [_STATE] * 4)
        admitted = graph.activate(admit, "sigmoid", graph.activate(new, "tanh"))
        cell = graph.add(graph.activate(keep, "sigmoid", cell), admitted)
        return graph.concat(graph.activate(show, "sigmoid", graph.activate(cell, "tanh")), cell)

    def _decision(self, graph: Tracer) -> Tensor:
        x = graph.activate(graph.input(BLOCK_FRAMES, _STATE), "relu")
        return graph.activate(self._linear(graph, x, "final_conv"), "sigmoid")

    def _linear(self, graph: Tracer, x: Tensor, name: str, suffix: str = "") -> Tensor:
        return graph.linear(x, self._param(f"{name}.weight{suffix}"), self._param(f"{name}.bias{suffix}"))

    def _param(self, name: str) -> Param:
        values, backend = load_weights()[name], self._backend
        param = Param(name, values.shape)
        self._weights[param] = (
            backend.load_matrix([values], bits=32) if values.ndim > 1 else backend.load_vector(values)
        )
        return param


def _slices(values: NDArray[np.float32], length: int, step: int) -> NDArray[np.float32]:
    """Overlapping, along the last axis."""
    return np.lib.stride_tricks.sliding_window_view(values, length, axis=-1)[..., ::step, :]
