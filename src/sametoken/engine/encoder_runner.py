"""Turns encoder inputs into the keys and values that a decoder's cross-attention reads."""

import abc
import functools
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..backends import ops
from ..backends.interface import Backend, Capacity, KVCache, Rows, Span
from ..models.loaded_model import LoadedModel
from .alignment import with_keys
from .encoder_input import EncoderInput

_TIMING_DECAY = 0.7
_MAX_TEXTS = 64  # in one pass

_Inputs: TypeAlias = Sequence[tuple[EncoderInput, Sequence[int]]]  # each with its pages


class EncoderRunner(abc.ABC):
    def __init__(self, loaded: LoadedModel, target: "EncoderRunner | None") -> None:
        """A draft model's is given the target's, which sees each input first."""
        products = (op.weight.shape for op in loaded.model.cross_attention_graph.ops if isinstance(op, ops.Linear))
        self.work_per_row: int = sum(outputs * inputs for outputs, inputs in products)
        self._target, self._seconds = target, 0.0

    @property
    def seconds_per_row(self) -> float:
        """Until a draft model has had an input, the target's time in proportion to the arithmetic."""
        if self._seconds or not self._target:
            return self._seconds
        return self._target.seconds_per_row * self.work_per_row / self._target.work_per_row

    @abc.abstractmethod
    def run(self, inputs: _Inputs) -> None: ...

    def _record(self, start: float, num_rows: int) -> None:
        seconds = (time.perf_counter() - start) / num_rows
        self._seconds = _TIMING_DECAY * (self._seconds or seconds) + (1 - _TIMING_DECAY) * seconds


class TextEncoderRunner(EncoderRunner):
    """Inputs lie end to end in a ragged batch, with as many rows as the longest possible one has."""

    def __init__(self, loaded: LoadedModel, backend: Backend, cache: KVCache, target: EncoderRunner | None) -> None:
        super().__init__(loaded, target)
        self._max_rows = cache.layout.encoder_length
        capacity = Capacity(self._max_rows, _MAX_TEXTS, self._max_rows)
        self._forward = backend.compile(loaded.model.cross_attention_graph, loaded.weights, cache, capacity)

    def run(self, inputs: _Inputs) -> None:
        batches, num_rows, start = [list[Span]()], 0, time.perf_counter()
        for text, pages in inputs:
            if num_rows + text.length > self._max_rows or len(batches[-1]) == _MAX_TEXTS:
                batches, num_rows = [*batches, []], 0
            batches[-1].append(
                Span(text.values.tolist(), range(text.length), 0, (), 0, pages, encoder_length=text.length)
            )
            num_rows += text.length
        for spans in batches:
            self._forward(spans).start()  # now, or it could fail within a drafter, whose errors are ignored
        self._record(start, sum(text.length for text, _ in inputs))


class AudioEncoderRunner(EncoderRunner):
    def __init__(self, loaded: LoadedModel, backend: Backend, cache: KVCache, target: EncoderRunner | None) -> None:
        super().__init__(loaded, target)
        model, encoder, self._length = loaded.model, loaded.model.encoder, cache.layout.encoder_length
        assert encoder
        self.checksum: bytes = loaded.encoder_checksum
        self.keeps_outputs = is_shared = False  # for a draft model that shares this encoder
        if isinstance(target, AudioEncoderRunner):
            is_shared = not loaded.has_encoder or bool(self.checksum and self.checksum == target.checksum)
            target.keeps_outputs |= is_shared
        self._compiled_extractor = functools.cache(lambda extractor: extractor.compile(backend))
        self._encode = None if is_shared else backend.compile_fixed(encoder.graph, loaded.weights)
        graph = model.cross_attention_graph
        assert graph.input
        shape = (self._length, graph.input.width)
        self._new_output: Callable[[], Rows] = lambda: Rows(backend.allocate_rows(*shape), range(shape[0]))
        self._own_output = functools.cache(self._new_output)
        self._cache_writer = functools.cache(
            lambda heads: backend.compile_fixed(with_keys(graph, heads) if heads else graph, loaded.weights, cache)
        )
        self._cache_writer(None)
        if not is_shared:
            self.work_per_row += encoder.cost().weights + encoder.cost().per_key * self._length

    def run(self, inputs: _Inputs) -> None:
        for window, pages in inputs:
            if window.feature_extractor:
                window.values = self._compiled_extractor(window.feature_extractor)(window.values)
                window.feature_extractor = None
            start = time.perf_counter()
            if self._encode:
                output = self._new_output() if self.keeps_outputs else self._own_output()
                self._encode(window.values, kept={"hidden_states": output})
                if self.keeps_outputs:
                    window.encoder_output = output
            else:
                assert window.encoder_output
                output = window.encoder_output
            if keys := self._cache_writer(None if self._target else window.alignment_heads)(output, pages):
                window.keys = list(keys.values())
            self._record(start, self._length)
