"""A decoder's pass over a ragged batch, and `Ops` to record it with."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from triton import cdiv

from ..interface import Capacity, Ops, Rotary, Span
from ..ragged import Flattener
from .cache import Bundles, PagedCache, Places
from .device import Device
from .kernels import rowwise
from .program import Count, Program, Rows
from .recorder import Recorder
from .weights import Weight

_BUNDLE = 16  # the fewest rows that a tensor core takes


class Logits(NamedTuple):
    rows: torch.Tensor
    num_rows: int
    started: Any
    ended: Any


class BatchPass:
    """A step costs the host one transfer and one graph launch. There is a graph for each power of two of rows."""

    def __init__(self, device: Device, forward: Callable[[Ops], Rows], cache: PagedCache, capacity: Capacity) -> None:
        self._device, self._inputs = device, _Inputs(device, cache, capacity)
        recorder = _BatchRecorder(device, self._inputs, cache)
        result = forward(recorder)
        self.program = Program(device, recorder.launches, result)
        self._logits = result.data
        self.program.launch(1)  # with every count at zero, this only compiles the kernels
        sizes = [min(1 << bits, capacity.num_rows) for bits in range((capacity.num_rows - 1).bit_length() + 1)]
        self._graphs = [device.capture(functools.partial(self.program.launch, size)) for size in sizes]

    def __call__(self, spans: Sequence[Span]) -> Logits:
        with self._device.active():
            started = self._device.mark()
            num_rows, num_logit_rows = self._inputs.send(spans)
            self._graphs[(num_rows - 1).bit_length()]()
            return Logits(self._logits, num_logit_rows, started, self._device.mark())


class _Inputs:
    """All that changes from step to step, in one block of memory. Every part starts on a multiple of 16 bytes."""

    def __init__(self, device: Device, cache: PagedCache, capacity: Capacity) -> None:
        self._device, self.capacity = device, capacity
        self.flattener = flattener = Flattener(cache.heads, capacity, _BUNDLE)

        def max_bundles(num_rows: int) -> int:
            return min(num_rows, capacity.num_sequences) + num_rows * cache.heads.group // _BUNDLE

        sizes = (1, 1, 1, *[capacity.num_rows] * 5, max_bundles(capacity.num_rows) + 1, flattener.max_pages)
        *self._starts, total = accumulate((4 * cdiv(size, 4) for size in sizes), initial=0)
        self._host = np.zeros(total, np.int32)
        self._block = device.send(self._host)
        rows, logit_rows, bundles, self.token_ids, self.positions, *rest = (self._block[at:] for at in self._starts)
        indices, table_starts, self.logit_rows, bundle_starts, page_tables = rest
        self.num_rows, self.num_logit_rows = Count(rows, int), Count(logit_rows, int)
        self.bundles = Bundles(bundle_starts, Count(bundles, max_bundles), _BUNDLE)
        self.places = Places(indices, table_starts, page_tables[flattener.num_source_pages :])
        last_source_rows = device.send(np.full(capacity.num_rows, capacity.source_length - 1, np.int32))
        self.source_places = Places(last_source_rows, table_starts, page_tables)

    def send(self, spans: Sequence[Span]) -> tuple[int, int]:
        """Returns the number of rows, and of those that need logits."""
        flat = self.flattener.flatten(spans)
        counts = [len(flat.token_ids)], [len(flat.logit_rows)], [len(flat.bundle_starts) - 1]
        for start, values in zip(self._starts, (*counts, *flat), strict=True):
            self._host[start : start + len(values)] = values
        used = self._starts[-1] + len(flat.pages)
        self._device.send(self._host[:used], self._block[:used])
        return len(flat.token_ids), len(flat.logit_rows)


class _BatchRecorder(Recorder):
    def __init__(self, device: Device, inputs: _Inputs, cache: PagedCache) -> None:
        super().__init__(device, inputs.capacity.num_rows)
        self._inputs, self._cache = inputs, cache
        self._angles: dict[Rotary, Rows] = {}

    def embed_tokens(self, table: Weight) -> Rows:
        self._inputs.flattener.limit(token_ids=table.num_outputs)
        return self._embed(self._inputs.token_ids, self._inputs.num_rows, table)

    def embed_positions(self, table: Weight) -> Rows:
        self._inputs.flattener.limit(positions=table.num_outputs)
        return self._embed(self._inputs.positions, self._inputs.num_rows, table)

    def rotate(self, x: Rows, head_width: int, rotary: Rotary) -> Rows:
        num_pairs = len(rotary.frequencies)
        if rotary not in self._angles:
            inputs = (self._inputs.positions, self._device.send(np.array(rotary.frequencies, np.float32)))
            self._angles[rotary] = self._by_tile(
                rowwise.rotary_angles, x.count, 2 * num_pairs, *inputs, float(rotary.scale)
            )
        angles = self._angles[rotary]
        return self._by_tile(rowwise.rotate, x.count, x.width, x, angles, HEAD_WIDTH=head_width, NUM_PAIRS=num_pairs)

    def attend(self, queries: Rows, keys: Rows, values: Rows, layer: int, scale: float, window: int | None) -> Rows:
        self.launches.append(self._cache.write(keys, values, layer, self._inputs.places))
        return self._attend(queries, layer, self._inputs.places, scale, window)

    def attend_source(self, queries: Rows, layer: int, scale: float) -> Rows:
        return self._attend(queries, layer, self._inputs.source_places, scale, None)

    def keep_logit_rows(self, x: Rows) -> Rows:
        return self._by_tile(rowwise.gather, self._inputs.num_logit_rows, x.width, self._inputs.logit_rows, x)

    def _attend(self, queries: Rows, layer: int, places: Places, scale: float, window: int | None) -> Rows:
        y = self._new(queries.count, queries.width)
        self.launches.append(self._cache.attend(queries, y, layer, places, self._inputs.bundles, scale, window))
        return y
