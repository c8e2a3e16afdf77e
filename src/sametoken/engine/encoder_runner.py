"""Turns an encoder input into the keys and values that a decoder's cross-attention reads."""

import functools
import time
from collections.abc import Sequence

from ..backends import ops
from ..backends.interface import Backend, KVCache
from ..models.loaded_model import LoadedModel
from .request import EncoderInput

_TIMING_DECAY = 0.7


class EncoderRunner:
    def __init__(self, loaded: LoadedModel, backend: Backend, cache: KVCache, target: "EncoderRunner | None") -> None:
        """A draft model's is given the target's, which sees each input first."""
        model, encoder = loaded.model, loaded.model.encoder
        assert encoder
        self.checksum: bytes = loaded.encoder_checksum
        self.keeps_outputs = False  # for a draft model that shares this encoder
        is_shared = not loaded.has_encoder or bool(target and self.checksum and self.checksum == target.checksum)
        if target and is_shared:
            target.keeps_outputs = True
        self._target, self._seconds = target, 0.0
        self._compiled_extractor = functools.cache(lambda extractor: extractor.compile(backend))
        self._encode = None if is_shared else backend.compile_fixed(encoder.graph, loaded.weights)
        self._write_cache = backend.compile_fixed(model.cross_attention_graph, loaded.weights, cache)
        projections = (op.weight.shape for op in model.cross_attention_graph.ops if isinstance(op, ops.Linear))
        self.work_per_row: int = sum(outputs * inputs for outputs, inputs in projections)
        if not is_shared:
            self.work_per_row += encoder.cost().weights + encoder.cost().per_key * cache.layout.encoder_length

    @property
    def seconds(self) -> float:
        """For one input. Until a draft model has had one, the target's time in proportion to the arithmetic."""
        if self._seconds or not self._target:
            return self._seconds
        return self._target.seconds * self.work_per_row / self._target.work_per_row

    def run(self, encoder_input: EncoderInput, pages: Sequence[int]) -> None:
        if encoder_input.feature_extractor:
            encoder_input.values = self._compiled_extractor(encoder_input.feature_extractor)(encoder_input.values)
            encoder_input.feature_extractor = None
        start = time.perf_counter()
        output = self._encode(encoder_input.values)["hidden_states"] if self._encode else encoder_input.encoder_output
        assert output is not None
        if self.keeps_outputs:
            encoder_input.encoder_output = output
        self._write_cache(output, pages)
        seconds = time.perf_counter() - start
        self._seconds = _TIMING_DECAY * (self._seconds or seconds) + (1 - _TIMING_DECAY) * seconds
