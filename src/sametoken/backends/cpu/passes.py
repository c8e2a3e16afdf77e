"""Compiled graphs. A call fills in the inputs and makes one native call, so a layer costs no Python."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.cpu.query_tiles import QUERY_TILE
from ..batch import RaggedBatch, check_encoder_pages
from ..graph import Graph
from ..interface import Capacity, KVCache, Rows, Span, Weights
from ..lowering import Lowering
from ..sampling import PendingToken, SampledToken, SamplingMetadata
from .program import Program
from .sampler import Sampler
from .target import CpuTarget
from .thread_pool import ThreadPool


class CpuBatchPass:
    """It has ended when the call returns, and it is its own result."""

    is_queued = False

    def __init__(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity, pool: ThreadPool) -> None:
        self._pool, self._batch = pool, RaggedBatch(graph, cache, capacity, QUERY_TILE, shares_prefixes=True)
        lowering = Lowering(CpuTarget(pool.num_threads), graph, weights, cache, self._batch, self._batch.block)
        self._outputs = {name: lowering.view(tensor) for name, tensor in graph.outputs.items()}
        self._input = lowering.view(graph.input) if graph.input else None
        self._seconds = 0.0
        if "logits" in self._outputs:  # an encoder has none
            self._sampler = Sampler(pool, self._outputs["logits"])
        self._program = Program(lowering.steps())
        pool.prepare(self._program)

    def __call__(self, spans: Sequence[Span]) -> "CpuBatchPass":
        start = time.perf_counter()
        self._batch.fill(spans)
        if self._input:
            self._input.as_array()[:] = np.concatenate(
                [_values(span.inputs) for span in spans if span.inputs is not None]
            )
        self._pool.run(self._program)
        self._seconds = time.perf_counter() - start
        return self

    def seconds(self) -> float:
        return self._seconds

    def read(self, output: str, row: int | slice) -> NDArray[Any]:
        values: NDArray[Any] = self._outputs[output].as_array()[row]
        return values.copy()

    def start(self) -> None:
        pass

    def prefetch(self, output: str, rows: Iterable[int]) -> None:
        pass

    def keep(self, output: str, target: Rows) -> None:
        _keep(self._outputs[output].as_array(), target)

    def sample_later(self, metadata: Sequence[SamplingMetadata], vocab_size: int) -> list[PendingToken]:
        raise TypeError("a pass on the CPU has ended, so its tokens are sampled at once")

    def sample(self, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        return self._sampler.sample(metadata) if metadata else []


class CpuFixedPass:
    def __init__(self, graph: Graph, weights: Weights, cache: KVCache | None, pool: ThreadPool) -> None:
        assert graph.input
        lowering = Lowering(CpuTarget(pool.num_threads), graph, weights, cache)
        self._pool, self._cache, self._program = pool, cache, Program(lowering.steps())
        self._input, self._encoder_pages = lowering.view(graph.input), lowering.encoder_pages
        self._outputs = {name: lowering.view(tensor) for name, tensor in graph.outputs.items()}
        pool.prepare(self._program)

    def __call__(
        self, values: NDArray[Any] | Rows, encoder_pages: Sequence[int] = (), kept: Mapping[str, Rows] | None = None
    ) -> dict[str, NDArray[Any]]:
        check_encoder_pages(encoder_pages, self._cache)
        self._encoder_pages[:], self._input.as_array()[:] = encoder_pages, _values(values)
        self._pool.run(self._program)
        for name, target in (kept or {}).items():
            _keep(self._outputs[name].as_array(), target)
        return {name: output.as_array().copy() for name, output in self._outputs.items() if name not in (kept or ())}


def _index(rows: Rows) -> Any:
    """A slice where it can be, which needs no copy."""
    return slice(rows.indices.start, rows.indices.stop) if isinstance(rows.indices, range) else rows.indices


def _values(source: NDArray[Any] | Rows) -> NDArray[Any]:
    values: NDArray[Any] = source.table[_index(source)] if isinstance(source, Rows) else source
    return values


def _keep(values: NDArray[Any], target: Rows) -> None:
    target.table[_index(target)] = values[: len(target.indices)]
