"""Lays a batch's spans end to end. This is the last check before kernels that have none.

Requests were validated long before, so a failure here is a bug.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from .interface import Capacity, Heads, Span, pages_for


class Flat(NamedTuple):
    """The first four have an item for each row."""

    token_ids: list[int]
    positions: list[int]
    indices: list[int]
    table_starts: list[int]  # in `pages`
    logit_rows: list[int]
    bundle_starts: list[int]  # among the queries that read one head of the cache; the last item is their number
    pages: list[int]  # for each sequence, its source's and then its own


class Flattener:
    def __init__(self, heads: Heads, capacity: Capacity, bundle_size: int) -> None:
        self._group, self._capacity, self._bundle_size = heads.group, capacity, bundle_size
        self._num_token_ids = self._num_positions = 2**31 - 1
        self.num_source_pages = pages_for(capacity.source_length)
        self.max_pages = capacity.num_sequences * (self.num_source_pages + pages_for(capacity.sequence_length))

    def limit(self, *, token_ids: int = sys.maxsize, positions: int = sys.maxsize) -> None:
        """They will index tables of these heights."""
        self._num_token_ids = min(self._num_token_ids, token_ids)
        self._num_positions = min(self._num_positions, positions)

    def flatten(self, spans: Sequence[Span]) -> Flat:
        flat, capacity, group = Flat([], [], [], [], [], [], []), self._capacity, self._group
        token_ids, positions, indices, table_starts, logit_rows, bundle_starts, pages = flat
        for span in spans:
            first, count = len(token_ids), len(span.token_ids)
            num_pages = pages_for(span.start + count)
            require(count > 0 and count == len(span.positions) and 0 <= span.num_logits <= count, "a span's size")
            require(0 <= span.start <= capacity.sequence_length - count, "a token's index")
            require(len(span.pages) >= num_pages, "a page table's length")
            require(len(span.source_pages) == self.num_source_pages, "a source's length")
            token_ids += span.token_ids
            positions += span.positions
            indices += range(span.start, span.start + count)
            table_starts += [len(pages)] * count
            pages += span.source_pages
            pages += span.pages[:num_pages]
            logit_rows += range(first + count - span.num_logits, first + count)
            bundle_starts += range(first * group, (first + count) * group, self._bundle_size)
        bundle_starts.append(len(token_ids) * group)
        require(len(token_ids) <= capacity.num_rows and len(spans) <= capacity.num_sequences, "the batch's size")
        require(min(token_ids) >= 0 and max(token_ids) < self._num_token_ids, "a token id")
        require(min(positions) >= 0 and max(positions) < self._num_positions, "a position")
        check_pages(pages, len(pages), capacity.num_pages)
        return flat


def check_pages(pages: Sequence[int], count: int, num_pages: int) -> None:
    require(len(pages) == count and (not pages or (min(pages) >= 0 and max(pages) < num_pages)), "a page number")


def require(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"{what} is out of range")
