"""`Ops` for the CPU."""

import numpy as np

from ..interface import Rotary
from .batch import Batch
from .buffers import Rows
from .cache import PagedCache
from .kernels import rowwise
from .recorder import Recorder
from .weights import PackedMatrix


class BatchRecorder(Recorder):
    def __init__(self, batch: Batch, cache: PagedCache, num_threads: int) -> None:
        super().__init__(batch.capacity.num_rows, num_threads)
        self._batch, self._cache = batch, cache
        self._angles: dict[Rotary, Rows] = {}

    def embed_tokens(self, table: PackedMatrix) -> Rows:
        self._batch.flattener.limit(token_ids=table.num_outputs)
        return self._embed(self._batch.token_ids, self._batch.num_rows, table)

    def embed_positions(self, table: PackedMatrix) -> Rows:
        self._batch.flattener.limit(positions=table.num_outputs)
        return self._embed(self._batch.positions, self._batch.num_rows, table)

    def rotate(self, x: Rows, head_width: int, rotary: Rotary) -> Rows:
        num_pairs = len(rotary.frequencies)
        if rotary not in self._angles:
            angles = self._angles[rotary] = self._new(x.count, 2 * num_pairs)
            frequencies = np.array(rotary.frequencies, np.float32)
            self._by_row(
                rowwise.rotary_angles, x, self._batch.positions, frequencies, num_pairs, angles, float(rotary.scale)
            )
        y = self._like(x)
        self._by_row(rowwise.rotate, x, x, self._angles[rotary], y, x.width // head_width, head_width, num_pairs)
        return y

    def attend(self, queries: Rows, keys: Rows, values: Rows, layer: int, scale: float, window: int | None) -> Rows:
        batch, y, length = self._batch, self._like(queries), self._batch.capacity.sequence_length
        self.steps += (
            self._cache.write_step(keys, values, layer, batch.places),
            self._cache.attend_step(queries, y, layer, batch.places, batch.bundles, scale, length, window or length),
        )
        return y

    def attend_source(self, queries: Rows, layer: int, scale: float) -> Rows:
        batch, y, length = self._batch, self._like(queries), self._batch.capacity.source_length
        self.steps.append(self._cache.attend_step(queries, y, layer, batch.source_places, batch.bundles, scale, length))
        return y

    def keep_logit_rows(self, x: Rows) -> Rows:
        y = self._new(self._batch.num_logit_rows, x.width)
        self._by_row(rowwise.gather, y, self._batch.logit_rows, x, y, x.width)
        return y
