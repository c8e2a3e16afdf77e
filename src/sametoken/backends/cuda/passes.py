"""Compiled graphs. A call only adds stages to the step's queue."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..batch import RaggedBatch, check_encoder_pages, require
from ..graph import Graph
from ..interface import Capacity, KVCache, Rows, Span, Weights
from ..lowering import Lowering
from ..sampling import PendingToken, SampledToken, SamplingMetadata
from ..sampling_tasks import patches_of, settle_close_tails
from ..steps import BatchSize, Strided
from .graph_cache import Stage, serial_numbers
from .program import Program
from .sampler import Sampler
from .step_queue import StepQueue, Ticket
from .target import CudaTarget

_LEAST_KEYS = 512


class CudaBatchPass:
    """Its kernels and grids are chosen for each power of two of rows, logits and sequences, and of four of keys."""

    def __init__(
        self, target: CudaTarget, queue: StepQueue, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity
    ) -> None:
        self._queue, self._batch = queue, RaggedBatch(graph, cache, capacity, target.query_tile)
        self._block = target.allocate(len(self._batch.block), np.int32)
        self._encoder_length = cache.layout.encoder_length
        lowering = Lowering(target, graph, weights, cache, self._batch, self._block)
        self._outputs = {name: (lowering.view(tensor), tensor.rows) for name, tensor in graph.outputs.items()}
        self._input = lowering.view(graph.input) if graph.input else None
        self._program, self._number = Program(target.device, lowering.steps()), next(serial_numbers)
        self._sampler = Sampler(target.device, queue, self._outputs["logits"][0]) if "logits" in self._outputs else None

    def __call__(self, spans: Sequence[Span]) -> "CudaPassResult":
        batch, patches, row = self._batch, [], 0
        batch.fill(spans)
        for span in spans:
            patches += patches_of(span.token_ids, 4 * (batch.first_token_id + row))
            row += len(span.token_ids)
        if self._input:
            _fill(self._queue, self._input, [span.inputs for span in spans if span.inputs is not None], row)
        size = self._size_of(spans)
        stage = Stage((self._number, size), functools.partial(self._program.launches, size), starts_pass=True)
        ticket = self._queue.write_rows(batch.block[None, : batch.num_used], _start_of(self._block), patches, stage)
        outputs = {
            name: (tensor, row if rows == "tokens" else batch.num_logit_rows)
            for name, (tensor, rows) in self._outputs.items()
        }
        return CudaPassResult(self._queue, ticket, outputs, self._sampler)

    def _size_of(self, spans: Sequence[Span]) -> BatchSize:
        counts = (self._batch.num_rows, self._batch.num_logit_rows, len(spans))
        length, num_keys = max(self._encoder_length, *(span.start + len(span.token_ids) for span in spans)), _LEAST_KEYS
        while num_keys < length:
            num_keys *= 4
        num_rows, num_logit_rows, num_sequences = (1 << max(count - 1, 0).bit_length() for count in counts)
        return BatchSize(num_rows, num_logit_rows, num_sequences, num_keys)


class CudaPassResult:
    is_queued = True

    def __init__(
        self, queue: StepQueue, ticket: Ticket, outputs: dict[str, tuple[Strided, int]], sampler: Sampler | None
    ) -> None:
        self._queue, self._ticket, self._outputs, self._sampler = queue, ticket, outputs, sampler
        self._fetched: dict[tuple[str, int], tuple[Callable[[], NDArray[np.float32]], int]] = {}

    def seconds(self) -> float | None:
        return self._ticket.seconds()

    def start(self) -> None:
        self._queue.submit()

    def prefetch(self, output: str, rows: Iterable[int]) -> None:
        if missing := [row for row in rows if (output, row) not in self._fetched]:
            tensor, count = self._outputs[output]
            values = self._queue.read_rows(_addresses(tensor, missing, count), tensor.width)
            self._fetched |= {(output, row): (values, index) for index, row in enumerate(missing)}

    def read(self, output: str, row: int | slice) -> NDArray[Any]:
        tensor, count = self._outputs[output]
        rows = range(count)[row] if isinstance(row, slice) else [range(count)[row]]
        self.prefetch(output, rows)
        copy = np.empty((len(rows), tensor.width), np.float32)
        for target, (values, index) in zip(copy, (self._fetched[output, each] for each in rows), strict=True):
            target[:] = values()[index]
        return copy if isinstance(row, slice) else copy[0]

    def keep(self, output: str, target: Rows) -> None:
        _keep(self._queue, *self._outputs[output], target)

    def sample_later(self, metadata: Sequence[SamplingMetadata], vocab_size: int) -> list[PendingToken]:
        assert self._sampler
        return self._sampler.queue(metadata, self._outputs["logits"][1], vocab_size)

    def sample(self, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        tokens = [token.result() for token in self.sample_later(metadata, 0)] if metadata else []
        return settle_close_tails(metadata, tokens, functools.partial(self.read, "logits"), self.sample)


class CudaFixedPass:
    def __init__(
        self, target: CudaTarget, queue: StepQueue, graph: Graph, weights: Weights, cache: KVCache | None
    ) -> None:
        assert graph.input
        lowering = Lowering(target, graph, weights, cache)
        self._queue, self._cache, program = queue, cache, Program(target.device, lowering.steps())
        self._input, self._encoder_pages = lowering.view(graph.input), lowering.encoder_pages
        self._outputs = {name: lowering.view(tensor) for name, tensor in graph.outputs.items()}
        launches = functools.partial(program.launches, BatchSize(0, 0, 0))
        self._stage = Stage((next(serial_numbers),), launches, starts_pass=True)

    def __call__(
        self, values: NDArray[Any] | Rows, encoder_pages: Sequence[int] = (), kept: Mapping[str, Rows] | None = None
    ) -> dict[str, NDArray[Any]]:
        check_encoder_pages(encoder_pages, self._cache)
        queue, reads = self._queue, {}
        _fill(queue, self._input, [values], self._input.max_rows)
        queue.write_rows(np.array([encoder_pages], np.int32), _start_of(self._encoder_pages), then=self._stage)
        for name, output in self._outputs.items():
            if kept and name in kept:
                _keep(queue, output, output.max_rows, kept[name])
            else:
                reads[name] = queue.read_rows(_addresses(output, range(output.max_rows), output.max_rows), output.width)
        queue.submit()  # now, since the caller may free the tables, and a failure within a drafter would be ignored
        return {name: read().copy() for name, read in reads.items()}


def _start_of(array: Any) -> NDArray[np.int64]:
    return np.array([array.address], np.int64)


def _addresses(tensor: Strided, rows: Sequence[int], count: int) -> NDArray[np.int64]:
    return _row_addresses(tensor.data, tensor.stride, rows, count)


def _places(rows: Rows, width: int) -> NDArray[np.int64]:
    require(rows.table.shape[1] == width, "a table's width")
    return _row_addresses(rows.table, width, rows.indices, len(rows.table))


def _row_addresses(data: Any, stride: int, rows: Sequence[int], count: int) -> NDArray[np.int64]:
    require(not rows or (min(rows) >= 0 and max(rows) < count), "a row")
    return np.array(rows, np.int64) * (4 * stride) + int(data.address)


def _fill(queue: StepQueue, tensor: Strided, parts: Sequence[NDArray[Any] | Rows], count: int) -> None:
    """The parts, which are all arrays or all rows of tables, lie end to end."""
    targets = _addresses(tensor, range(count), count)
    if tables := [_places(part, tensor.width) for part in parts if isinstance(part, Rows)]:
        require(sum(map(len, tables)) == count, "the number of input rows")
        queue.copy_rows(np.concatenate(tables), targets, tensor.width)
    else:
        values = np.empty((count, tensor.width), np.float32)
        values[:] = np.concatenate([part for part in parts if not isinstance(part, Rows)])
        queue.write_rows(values, targets)


def _keep(queue: StepQueue, tensor: Strided, count: int, target: Rows) -> None:
    queue.copy_rows(_addresses(tensor, range(len(target.indices)), count), _places(target, tensor.width), tensor.width)
