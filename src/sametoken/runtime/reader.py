"""Turns a source into the keys and values that a decoder attends to."""

import functools
import time
from collections.abc import Sequence

from ..backends.interface import Backend, Cache
from ..models.mel import LogMel
from ..models.network import Network
from .source import Source

_MEMORY = 0.7


class SourceReader:
    def __init__(self, network: Network, backend: Backend, cache: Cache, target: "SourceReader | None") -> None:
        """A draft's reader is given the target's, which reads each source first."""
        model, shape, encoder = network.architecture, network.architecture.encoder, network.encoder
        assert shape
        self._checksum: bytes = network.encoder_checksum
        if target and self._checksum and self._checksum == target._checksum:
            encoder = None
        frames = (2 * shape.length, shape.num_bands)
        self._target, self._is_borrowed_from = target, False
        self._log_mel = functools.cache(lambda: LogMel(backend, shape.num_bands, 2 * shape.length))
        self._encode = backend.prepare_block(encoder.forward, frames) if encoder else None
        self._store = backend.prepare_block(network.decoder.store_source, (shape.length, model.width), cache)
        if target and not encoder:
            target._is_borrowed_from = True
        layer = 4 * model.width + 2 * shape.mlp_width + 2 * shape.length
        self._work = model.width * (bool(encoder) * shape.num_layers * layer + len(model.layers) * 2 * model.width)
        self._seconds = 0.0

    @property
    def seconds(self) -> float:
        """For one source. Until a draft has read one, the target's time in proportion to the arithmetic."""
        if self._seconds or not self._target:
            return self._seconds
        return self._target.seconds * self._work / self._target._work

    def read(self, source: Source, pages: Sequence[int]) -> None:
        if source.values.ndim == 1:
            source.values = self._log_mel()(source.values)
        start = time.perf_counter()
        encoded = self._encode(source.values) if self._encode else source.encoded
        assert encoded is not None
        if self._is_borrowed_from:
            source.encoded = encoded
        self._store(encoded, pages)
        seconds = time.perf_counter() - start
        self._seconds = _MEMORY * (self._seconds or seconds) + (1 - _MEMORY) * seconds
