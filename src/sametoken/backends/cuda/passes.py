"""Compiled graphs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..batch import RaggedBatch, check_encoder_pages
from ..graph import Graph
from ..interface import Capacity, KVCache, Span, Weights
from ..sampling import SampledToken, SamplingMetadata
from . import program, sampler
from .device import Device
from .lowering import Lowering

_QUERY_TILE = 16  # the fewest rows that a tensor core takes


@dataclass(frozen=True)
class CudaResult:
    device: Device
    outputs: Mapping[str, torch.Tensor]
    started: Any  # CUDA events
    ended: Any

    def seconds(self) -> float | None:
        return self.started.elapsed_time(self.ended) / 1e3 if self.ended.query() else None

    def read(self, output: str, row: int | slice) -> NDArray[Any]:
        with self.device.active():
            return self.device.fetch(self.outputs[output][row])

    def sample(self, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        if not metadata:
            return []
        with self.device.active():
            return sampler.sample(self.device, self.outputs["logits"], metadata)


class CudaBatchPass:
    """A step costs the host one transfer and one launch of a CUDA graph. There is one for each power of two of rows."""

    def __init__(self, device: Device, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> None:
        self._device, self._batch = device, RaggedBatch(graph, cache, capacity, _QUERY_TILE)
        lowering = Lowering(device, graph, weights, cache, self._batch)
        self._block, self._launches = lowering.block, lowering.launches()  # they own the memory that the graphs use
        self._outputs = {name: (lowering.view(tensor).data, tensor.rows) for name, tensor in graph.outputs.items()}
        program.run(self._launches, 1)  # with every count at zero, this only compiles the kernels
        sizes = [min(1 << bits, capacity.num_rows) for bits in range((capacity.num_rows - 1).bit_length() + 1)]
        self._cuda_graphs = [device.capture(functools.partial(program.run, self._launches, size)) for size in sizes]

    def __call__(self, spans: Sequence[Span]) -> CudaResult:
        batch = self._batch
        with self._device.active():
            started = self._device.mark()
            batch.fill(spans)
            self._device.send(batch.block[: batch.num_used], self._block[: batch.num_used])
            self._cuda_graphs[(batch.num_rows - 1).bit_length()]()
            outputs = {
                name: data[: batch.num_rows if rows == "tokens" else batch.num_logit_rows]
                for name, (data, rows) in self._outputs.items()
            }
            return CudaResult(self._device, outputs, started, self._device.mark())


class CudaFixedPass:
    """Its launches are large, so it needs no CUDA graph. It waits for the GPU only if it has outputs."""

    def __init__(
        self, device: Device, graph: Graph, weights: Weights, cache: KVCache | None, kv_dtype: torch.dtype
    ) -> None:
        assert graph.input
        lowering = Lowering(device, graph, weights, cache, encoder_kv_dtype=kv_dtype)
        self._device, self._cache, self._launches = device, cache, lowering.launches()
        self._input, self._encoder_pages = lowering.view(graph.input).data, lowering.encoder_pages
        self._outputs = {name: lowering.view(tensor).data for name, tensor in graph.outputs.items()}

    def __call__(self, values: NDArray[Any], encoder_pages: Sequence[int] = ()) -> dict[str, NDArray[Any]]:
        check_encoder_pages(encoder_pages, self._cache)
        with self._device.active():
            if encoder_pages:
                self._device.send(np.array(encoder_pages, np.int32), self._encoder_pages)
            self._device.send(np.array(values, np.float32), self._input)
            program.run(self._launches, 0)
            return {name: self._device.fetch(data) for name, data in self._outputs.items()}
