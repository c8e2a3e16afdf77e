"""The target's final hidden state for each token in its cache, which is what a draft head reads."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import PassResult, Span
from .kv_cache import KVCacheManager, PageTable
from .sequence import TokenSequence


class HiddenStates:
    """They are numbered like the pages of a full-attention group, so a cached prefix brings its own along."""

    def __init__(self, cache: KVCacheManager, hidden_size: int) -> None:
        self._group = next(number for number, group in enumerate(cache.layout.groups) if not group.sliding_window)
        self._rows = np.empty((cache.pools[self._group].num_pages * PAGE_SIZE, hidden_size), np.float32)
        self._tables: dict[TokenSequence, PageTable] = {}

    @staticmethod
    def page_bytes(hidden_size: int) -> int:
        return PAGE_SIZE * hidden_size * np.dtype(np.float32).itemsize

    def record(self, spans: Iterable[tuple[PageTable, Span]], result: PassResult) -> None:
        places = []
        for table, span in spans:
            places += self._places(table, span.start, span.start + len(span.token_ids))
        self._rows[places] = result.read("hidden_states", slice(len(places)))

    def views(self, group: int, page: int) -> list[NDArray[np.uint8]]:
        """The memory of those that go with a group's page, if any do."""
        rows = self._rows[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]
        return [rows.ravel().view(np.uint8)] if group == self._group else []

    def follow(self, table: PageTable) -> None:
        """Let a head read the table's sequence, until that is released."""
        self._tables[table.sequence] = table

    def count(self, sequence: TokenSequence) -> int:
        """How many of its tokens have one."""
        return self._tables[sequence].num_computed if sequence in self._tables else 0

    def read(self, sequence: TokenSequence, start: int, stop: int) -> NDArray[np.float32]:
        return self._rows[self._places(self._tables[sequence], start, stop)]

    def release(self, sequence: TokenSequence) -> None:
        self._tables.pop(sequence, None)

    def _places(self, table: PageTable, start: int, stop: int) -> list[int]:
        pages = table.pages[self._group]
        return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in range(start, stop)]
