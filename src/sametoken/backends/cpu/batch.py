"""The ragged batch, in arrays whose addresses never change."""

from collections.abc import Sequence

import numpy as np

from ..interface import Capacity, Heads, Span, pages_for
from .cache import Bundles, Places
from .kernels.attention import BUNDLE
from .memory import allocate
from .program import Count


class Batch:
    """The inputs of a recorded forward pass."""

    def __init__(self, heads: Heads, capacity: Capacity) -> None:
        self.heads, self.capacity = heads, capacity
        self.num_rows, self.num_logit_rows = Count(), Count()
        self._columns = allocate(4 * capacity.num_rows, np.int32).reshape(4, -1)
        self.token_ids, self.positions, indices, table_starts = self._columns
        self.logit_rows = allocate(capacity.num_rows, np.int32)
        self.bundles = Bundles(allocate(capacity.num_rows * heads.num_queries + 1, np.int32), Count())
        # Each sequence's table lists its source's pages, and then its own.
        self._num_source_pages = pages_for(capacity.source_length)
        pages_each = self._num_source_pages + pages_for(capacity.sequence_length)
        self._page_tables = allocate(capacity.num_sequences * pages_each, np.int32)
        self.places = Places(indices, table_starts, self._page_tables[self._num_source_pages :])
        last_source_rows = np.full(capacity.num_rows, capacity.source_length - 1, np.int32)
        self.source_places = Places(last_source_rows, table_starts, self._page_tables)
        self.num_token_ids = self.num_positions = np.iinfo(np.int32).max  # lowered by the tables that they index

    def fill(self, spans: Sequence[Span]) -> None:
        """The last check before kernels that have none. Requests were validated long before, so a failure is a bug."""
        lists: list[list[int]] = [[] for _ in range(7)]
        token_ids, positions, indices, table_starts, logit_rows, bundle_starts, pages = lists
        group = self.heads.num_queries // self.heads.num_kv
        for span in spans:
            first, count = len(token_ids), len(span.token_ids)
            num_pages = pages_for(span.start + count)
            require(count > 0 and count == len(span.positions) and 0 <= span.num_logits <= count, "a span's size")
            require(0 <= span.start <= self.capacity.sequence_length - count, "a token's index")
            require(len(span.pages) >= num_pages, "a page table's length")
            require(len(span.source_pages) == self._num_source_pages, "a source's length")
            token_ids += span.token_ids
            positions += span.positions
            indices += range(span.start, span.start + count)
            table_starts += [len(pages)] * count
            pages += span.source_pages
            pages += span.pages[:num_pages]
            logit_rows += range(first + count - span.num_logits, first + count)
            bundle_starts += range(first * group, (first + count) * group, BUNDLE)
        require(len(token_ids) <= self.capacity.num_rows and len(pages) <= len(self._page_tables), "the batch's size")
        require(min(token_ids) >= 0 and max(token_ids) < self.num_token_ids, "a token id")
        require(min(positions) >= 0 and max(positions) < self.num_positions, "a position")
        require(min(pages) >= 0 and max(pages) < self.capacity.num_pages, "a page number")
        self._columns[:, : len(token_ids)] = token_ids, positions, indices, table_starts
        self.logit_rows[: len(logit_rows)] = logit_rows
        self.bundles.starts[: len(bundle_starts) + 1] = [*bundle_starts, len(token_ids) * group]
        self._page_tables[: len(pages)] = pages
        self.num_rows.set(len(token_ids))
        self.num_logit_rows.set(len(logit_rows))
        self.bundles.num_bundles.set(len(bundle_starts))


def require(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"{what} is out of range")
