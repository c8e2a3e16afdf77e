"""The ragged batch and the paged cache, in arrays whose addresses never change."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interface import PAGE_SIZE, Capacity, Heads, Span
from .kernels.attention import BUNDLE
from .memory import allocate, round_up
from .program import Count

_SYSTEM_PAGE_BYTES = 4096


def page_bytes(num_layers: int, heads: Heads, dtype: np.dtype[Any]) -> int:
    """An odd number of 4 KiB, so that one head's pages do not all fall in the same sets of the CPU's caches.

    The slack also takes the kernels' reads past the last value.
    """
    used = num_layers * heads.num_kv * 2 * PAGE_SIZE * heads.width * dtype.itemsize
    return round_up(used, 2 * _SYSTEM_PAGE_BYTES) + _SYSTEM_PAGE_BYTES


class Batch:
    """The inputs of a recorded forward pass."""

    def __init__(self, num_layers: int, heads: Heads, capacity: Capacity, dtype: np.dtype[Any]) -> None:
        self.heads, self.capacity = heads, capacity
        self.page_stride = page_bytes(num_layers, heads, dtype) // dtype.itemsize
        self.cache = allocate(capacity.num_pages * self.page_stride, dtype)
        self.num_rows, self.num_logit_rows, self.num_bundles = Count(), Count(), Count()
        self._columns = allocate(4 * capacity.num_rows, np.int32).reshape(4, -1)
        self.token_ids, self.positions, self.indices, self.table_starts = self._columns
        self.logit_rows = allocate(capacity.num_rows, np.int32)
        self.bundle_starts = allocate(capacity.num_rows * heads.num_queries + 1, np.int32)
        pages_each = round_up(capacity.sequence_length, PAGE_SIZE) // PAGE_SIZE
        self.page_tables = allocate(capacity.num_sequences * pages_each, np.int32)
        self.num_token_ids = self.num_positions = np.iinfo(np.int32).max  # lowered by the tables that they index

    def layer_cache(self, layer: int) -> NDArray[Any]:
        return self.cache[layer * self.heads.num_kv * 2 * PAGE_SIZE * self.heads.width :]

    def fill(self, spans: Sequence[Span]) -> None:
        """The last check before kernels that have none. Requests were validated long before, so a failure is a bug."""
        lists: list[list[int]] = [[] for _ in range(7)]
        token_ids, positions, indices, table_starts, logit_rows, bundle_starts, pages = lists
        group = self.heads.num_queries // self.heads.num_kv
        for span in spans:
            first, count = len(token_ids), len(span.token_ids)
            num_pages = round_up(span.start + count, PAGE_SIZE) // PAGE_SIZE
            _require(count > 0 and count == len(span.positions) and 0 <= span.num_logits <= count, "a span's size")
            _require(0 <= span.start <= self.capacity.sequence_length - count, "a token's index")
            _require(len(span.pages) >= num_pages, "a page table's length")
            token_ids += span.token_ids
            positions += span.positions
            indices += range(span.start, span.start + count)
            table_starts += [len(pages)] * count
            pages += span.pages[:num_pages]
            logit_rows += range(first + count - span.num_logits, first + count)
            bundle_starts += range(first * group, (first + count) * group, BUNDLE)
        _require(len(token_ids) <= self.capacity.num_rows and len(pages) <= len(self.page_tables), "the batch's size")
        _require(min(token_ids) >= 0 and max(token_ids) < self.num_token_ids, "a token id")
        _require(min(positions) >= 0 and max(positions) < self.num_positions, "a position")
        _require(min(pages) >= 0 and max(pages) < self.capacity.num_pages, "a page number")
        self._columns[:, : len(token_ids)] = token_ids, positions, indices, table_starts
        self.logit_rows[: len(logit_rows)] = logit_rows
        self.bundle_starts[: len(bundle_starts) + 1] = [*bundle_starts, len(token_ids) * group]
        self.page_tables[: len(pages)] = pages
        self.num_rows.set(len(token_ids))
        self.num_logit_rows.set(len(logit_rows))
        self.num_bundles.set(len(bundle_starts))


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"{what} is out of range")
