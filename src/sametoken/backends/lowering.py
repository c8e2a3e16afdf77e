"""Turns each op of a graph into steps, for either kind of device."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ModelError
from ..kernels import rowwise, scans
from ..kernels.activations import ACTIVATIONS, activate
from ..kernels.language.compiler import Kernel
from ..kernels.language.vectors import LANES
from ..kernels.rope import rope, rope_angles
from . import ops
from .batch import QueryTiles, RaggedBatch, SlotMapping, tile_starts
from .cache_spec import CacheGroup, CrossAttentionSpec, pages_for
from .experts import ExpertsLowering, route_step
from .fusion import fuse_products
from .graph import Graph
from .interface import KVCache, Weights
from .matrices.matrix import Matrix
from .norms import norm_step
from .pages import Pages
from .planner import plan_buffers
from .states import States
from .steps import Array, Count, Step, Strided, by_row, row_stride
from .target import Attention, OpLowering, Target


class Lowering:
    """A graph with its memory. It needs a `batch`, unless its input has a fixed shape.

    `block` is where the kernels find that batch's integers.
    """

    def __init__(
        self,
        target: Target,
        graph: Graph,
        weights: Weights,
        cache: KVCache | None,
        batch: RaggedBatch | None = None,
        block: Array | None = None,
    ) -> None:
        graph = fuse_products(graph, weights)
        self._target, self._graph, self._weights, self._cache = target, graph, weights, cache
        if batch:
            self._capacity, self._batch = batch.capacity, batch.arrays(block)
            self._num_scratch_pages = batch.num_scratch_pages
        self.encoder_pages = target.allocate(pages_for(cache.layout.encoder_length) if cache else 0, np.int32)
        """Where a graph of a fixed shape writes its keys and values."""
        self._scratch_pages = functools.cache(
            functools.partial(Pages, target)
        )  # an encoder's layers take turns in them
        self._lowerings = {op: lowering for op in graph.ops if (lowering := self._lowering_of(op))}
        self._memory = plan_buffers(
            graph, self._buffer_floats, lambda count: target.allocate(count, np.float32), self._workspace_floats
        )

    def steps(self) -> list[Step]:
        return [step for op in self._graph.ops for step in self._lower(op)]

    def view(self, tensor: ops.Tensor) -> Strided:
        data = self._memory[tensor.buffer][tensor.offset :]
        rows = tensor.rows
        if isinstance(rows, int):
            count = Count(rows)
        elif rows == "tokens":
            count = Count.at(self._batch.num_rows)
        else:
            count = Count.at(self._batch.num_logit_rows, lambda batch: batch.num_logit_rows)
        return Strided(data, row_stride(tensor.buffer.width), tensor.width, count, self._max_rows(rows))

    def _lower(self, op: ops.Op) -> Iterator[Step]:
        view, weights = self.view, self._weights
        arguments: tuple[Any, ...]
        match op:
            case _ if op in self._lowerings:
                yield from self._lowerings[op].steps(view, self._memory.get(op))
            case ops.Norm(out, x):
                yield norm_step(op, weights, view(x), view(out))
            case ops.Activate(out, x, activation, factor):
                options = (x.width, ACTIVATIONS.index(activation), factor is not None)
                yield self._by_row(activate, out, view(x), view(factor or x), view(out), *options)
            case ops.Add(out, a, b):
                terms = (weights[b].data, 0) if isinstance(b, ops.Param) else (view(b),)
                yield self._by_row(rowwise.add, out, view(a), *terms, view(out), out.width)
            case ops.Scale(out, x, factor):
                yield self._by_row(rowwise.scale, out, view(x), view(out), out.width, float(factor))
            case ops.Multiply(out, x, ops.Tensor() as column_or_tensor):
                operands = (view(x), view(column_or_tensor), view(out))
                yield self._by_row(rowwise.multiply, out, *operands, out.width, column_or_tensor.width == 1)
            case ops.Multiply(out, x, ops.Param() as vector):
                yield self._by_row(rowwise.multiply, out, view(x), weights[vector].data, 0, view(out), out.width, False)
            case ops.Concat(out, a, b):
                yield self._by_row(rowwise.concat, out, view(a), view(b), view(out), a.width, b.width)
            case ops.ScaleByPosition(out, x, period, factors):
                table = (self._batch.positions, period, np.array(factors, np.float32))
                yield self._by_row(rowwise.scale_by_position, out, view(x), view(out), out.width, *table)
            case ops.Route():
                yield route_step(op, view, weights)
            case ops.Discretize(out, x, a_log, dt_bias, limits):
                settings = (weights[a_log].data, weights[dt_bias].data, x.width, *map(float, limits))
                yield self._by_row(scans.discretize, out, view(x), view(out), *settings)
            case ops.Scan():
                assert self._cache
                assert self._batch.scans
                states: States = self._cache.states
                yield from states.steps(op, view, weights, self._batch.scans)
            case ops.RopeAngles(out, spec):
                frequencies = np.array(spec.frequencies, np.float32)
                arguments = (self._batch.positions, frequencies, len(frequencies), view(out), float(spec.scale))
                step = self._by_row(rope_angles, out, *arguments)
                yield replace(step, grain=max(1, step.grain // LANES))  # this kernel has no vectors
            case ops.ApplyRope(out, x, angles, head_dim):
                shape = (x.width // head_dim, head_dim, angles.width // 2)
                yield self._by_row(rope, out, view(x), view(angles), view(out), *shape)
            case ops.Embed():
                yield self._embed(op)
            case ops.GatherLogitRows(out, x):
                yield self._by_row(rowwise.gather, out, self._batch.logit_rows, view(x), view(out), out.width)
            case ops.Im2col(out, x, stride):
                yield self._by_row(rowwise.im2col, out, view(x), view(out), x.width, x.rows, stride)
            case ops.WriteCache():
                yield self._write_cache(op)
            case ops.PagedAttention():
                yield from self._paged_attention(op)
            case ops.BidirectionalAttention():
                yield from self._bidirectional_attention(op)
            case _:
                raise ModelError(f"there is no kernel for {type(op).__name__}")

    def _lowering_of(self, op: ops.Op) -> OpLowering | None:
        match op:
            case ops.FusedLinear():
                return self._target.linear(op, self._weights, self._max_rows(op.x.rows))
            case ops.HeadLinear():
                return self._target.head_linear(op, self._weights, self._max_rows(op.x.rows))
            case ops.Experts():
                return ExpertsLowering(op, self._weights, self._max_rows(op.x.rows), self._target)
        return None

    def _embed(self, op: ops.Embed) -> Step:
        y = self.view(op.out)
        ids = np.arange(y.max_rows, dtype=np.int32) if op.index == "all" else getattr(self._batch, op.index)
        table: Matrix = self._weights[op.table].matrices[0]
        return table.lookup_step(ids, y.count, y)

    def _write_cache(self, op: ops.WriteCache) -> Step:
        assert self._cache
        group, layer, table = self._cache.layout.locate(op.spec)
        if isinstance(op.keys.rows, int):
            slots = _one_sequence(op.keys.rows, self.encoder_pages)
        else:
            slots = self._batch.slot_mappings[table]._replace(indices=self._batch.slot_mappings[0].indices)
        pages: Pages = self._cache.storage[group]
        return pages.write_step(self.view(op.keys), self.view(op.values), layer, slots, self._target.num_threads)

    def _paged_attention(self, op: ops.PagedAttention) -> Iterator[Step]:
        assert self._cache
        group, layer, table = self._cache.layout.locate(op.spec)
        tilings = self._batch.encoder_tiles if isinstance(op.spec, CrossAttentionSpec) else self._batch.query_tiles
        slots, tiles = self._batch.slot_mappings[table], tilings[op.spec.heads.queries_per_kv]
        pages: Pages = self._cache.storage[group]
        queries, y, sinks = self.view(op.queries), self.view(op.out), self._weights[op.sinks].data if op.sinks else None
        softmax = (op.scale, op.softcap, sinks, self._bias(op, slots))
        operands = Attention(queries, y, pages, layer, slots, tiles, self._max_keys(op), *softmax)
        return self._target.attention_steps(operands, self._memory.get(op))

    def _max_keys(self, op: ops.PagedAttention | ops.BidirectionalAttention) -> int:
        if isinstance(op, ops.BidirectionalAttention):
            return self._max_rows(op.out.rows)
        return op.spec.encoder_length if isinstance(op.spec, CrossAttentionSpec) else self._capacity.sequence_length

    def _bidirectional_attention(self, op: ops.BidirectionalAttention) -> Iterator[Step]:
        """It is paged attention over scratch pages, with every query placed at the last index."""
        heads, length = op.heads, self._max_rows(op.out.rows)
        if isinstance(op.out.rows, int):
            num_pages, last_indices = pages_for(length), np.full(length, length - 1, np.int32)
            slots = _one_sequence(length, np.arange(num_pages, dtype=np.int32))
            starts = np.array(tile_starts([length * heads.queries_per_kv], self._target.query_tile), np.int32)
            tiles = QueryTiles(starts, np.array([len(starts) - 1, 0], np.int32), self._target.query_tile)
        else:
            num_pages, last_indices = self._num_scratch_pages, self._batch.slot_mappings[-1].indices
            slots, tiles = self._batch.slot_mappings[0], self._batch.query_tiles[heads.queries_per_kv]
        group = CacheGroup(heads.num_kv_heads, heads.head_dim, None, 1)
        pages, bias = self._scratch_pages(group, num_pages, np.dtype(np.float32)), self._bias(op, slots)
        yield pages.write_step(self.view(op.keys), self.view(op.values), 0, slots, self._target.num_threads)
        slots = slots._replace(indices=last_indices)
        queries, y = self.view(op.queries), self.view(op.out)
        operands = Attention(queries, y, pages, 0, slots, tiles, self._max_keys(op), op.scale, bias=bias)
        yield from self._target.attention_steps(operands, self._memory.get(op))

    def _bias(self, op: ops.PagedAttention | ops.BidirectionalAttention, slots: SlotMapping) -> Any:
        return op.bias and (self._weights[op.bias.table].data, op.bias.reach, slots.indices)

    def _by_row(self, kernel: Kernel, like: ops.Tensor, *arguments: Any) -> Step:
        return by_row(kernel, self.view(like), *arguments)

    def _max_rows(self, rows: ops.Rows) -> int:
        return rows if isinstance(rows, int) else self._capacity.num_rows

    def _buffer_floats(self, buffer: ops.Buffer) -> int:
        return self._max_rows(buffer.rows) * row_stride(buffer.width)

    def _workspace_floats(self, op: ops.Op) -> int | None:
        if isinstance(op, ops.PagedAttention | ops.BidirectionalAttention):
            heads = op.spec.heads if isinstance(op, ops.PagedAttention) else op.heads
            shape, is_encoder = (
                (heads, self._max_rows(op.out.rows), self._max_keys(op)),
                isinstance(op, ops.BidirectionalAttention),
            )
            return self._target.attention_workspace_floats(*shape, is_encoder=is_encoder) or None
        return (self._lowerings[op].workspace_floats or None) if op in self._lowerings else None


def _one_sequence(length: int, pages: Any) -> SlotMapping:
    return SlotMapping(np.arange(length, dtype=np.int32), np.zeros(length, np.int32), pages)
