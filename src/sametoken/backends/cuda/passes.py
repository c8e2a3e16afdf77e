"""Compiled graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import RaggedBatch, check_encoder_pages, input_rows
from ..graph import Graph
from ..interface import Capacity, KVCache, Span, Weights
from ..lowering import Lowering
from ..sampling import SampledToken, SamplingMetadata
from ..steps import BatchSize, Strided
from .device import Device
from .device import Graph as CudaGraph
from .program import Program
from .target import CudaTarget


class CudaBatchPass:
    """It is its own result. There is a CUDA graph for each power of two of rows, logits and sequences that it meets."""

    def __init__(self, target: CudaTarget, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> None:
        self._device, self._batch = target.device, RaggedBatch(graph, cache, capacity, target.query_tile)
        self._block = target.allocate(len(self._batch.block), np.int32)
        lowering = Lowering(target, graph, weights, cache, self._batch, self._block)
        self._outputs = {name: (lowering.view(tensor), tensor.rows) for name, tensor in graph.outputs.items()}
        self._input = lowering.view(graph.input) if graph.input else None
        self._program = Program(self._device, lowering.steps())
        self._graphs: dict[BatchSize, CudaGraph] = {}

    def __call__(self, spans: Sequence[Span]) -> "CudaBatchPass":
        batch, device = self._batch, self._device
        self._started = device.mark()
        batch.fill(spans)
        device.upload(batch.block[: batch.num_used], self._block)
        if self._input:
            _write(device, self._input, input_rows(spans))
        size = BatchSize(
            *(1 << (count - 1).bit_length() for count in (batch.num_rows, batch.num_logit_rows, len(spans)))
        )
        if size not in self._graphs:
            self._graphs[size] = device.record(self._program.launches(size))
        self._graphs[size].launch()
        self._ended = device.mark()
        return self

    def seconds(self) -> float | None:
        return self._ended.seconds_since(self._started)

    def read(self, output: str, row: int | slice) -> NDArray[Any]:
        tensor, rows = self._outputs[output]
        count = self._batch.num_rows if rows == "tokens" else self._batch.num_logit_rows
        values: NDArray[Any] = _read(self._device, tensor, count)[row]
        return values

    def sample(self, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        from ..cpu.sampler import sample_row

        return [sample_row(self.read("logits", each.row), each._replace(row=0)) for each in metadata]


class CudaFixedPass:
    def __init__(self, target: CudaTarget, graph: Graph, weights: Weights, cache: KVCache | None) -> None:
        assert graph.input
        lowering = Lowering(target, graph, weights, cache)
        self._device, self._cache, self._program = target.device, cache, Program(target.device, lowering.steps())
        self._input, self._encoder_pages = lowering.view(graph.input), lowering.encoder_pages
        self._outputs = {name: lowering.view(tensor) for name, tensor in graph.outputs.items()}
        self._graph = self._device.record(self._program.launches(BatchSize(0, 0, 0)))

    def __call__(self, values: NDArray[Any], encoder_pages: Sequence[int] = ()) -> dict[str, NDArray[Any]]:
        check_encoder_pages(encoder_pages, self._cache)
        self._device.upload(np.array(encoder_pages, np.int32), self._encoder_pages)
        _write(self._device, self._input, values)
        self._graph.launch()
        return {name: _read(self._device, output, output.max_rows) for name, output in self._outputs.items()}


def _write(device: Device, tensor: Strided, values: NDArray[Any]) -> None:
    rows = np.zeros((len(values), tensor.stride), np.float32)
    rows[:, : tensor.width] = values
    device.upload(rows.ravel(), tensor.data)


def _read(device: Device, tensor: Strided, count: int) -> NDArray[np.float32]:
    data = device.download(tensor.data[: count * tensor.stride])
    return np.ndarray((count, tensor.width), np.float32, data, strides=(4 * tensor.stride, 4)).copy()
