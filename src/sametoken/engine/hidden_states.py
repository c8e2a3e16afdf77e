"""The target's final hidden state for each token in its cache, which is what a draft head reads."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import Backend, ExportingBackend, PassResult, Rows, Span
from .kv_cache import KVCacheManager, PageTable
from .sequence import TokenSequence


class HiddenStates:
    """They are numbered like the pages of a full-attention group, so a cached prefix brings its own along.

    They stay in the device's memory.
    """

    def __init__(self, backend: Backend, cache: KVCacheManager, hidden_size: int) -> None:
        self._group = next(number for number, group in enumerate(cache.layout.groups) if not group.sliding_window)
        self._rows = backend.allocate_rows(cache.pools[self._group].num_pages * PAGE_SIZE, hidden_size)
        self._tables: dict[TokenSequence, PageTable] = {}

    @staticmethod
    def page_bytes(hidden_size: int) -> int:
        return PAGE_SIZE * hidden_size * np.dtype(np.float32).itemsize

    def record(self, spans: Iterable[tuple[PageTable, Span]], result: PassResult) -> None:
        places = []
        for table, span in spans:
            places += self._places(table, span.start, span.start + len(span.token_ids))
        result.keep("hidden_states", Rows(self._rows, places))

    def views(self, backend: ExportingBackend, group: int, page: int) -> list[Any]:
        """The memory of those that go with a group's page, if any do."""
        rows = range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
        return [backend.view_rows(self._rows, rows)] if group == self._group else []

    def follow(self, table: PageTable) -> None:
        """Let a head read the table's sequence, until that is released."""
        self._tables[table.sequence] = table

    def count(self, sequence: TokenSequence) -> int:
        """How many of its tokens have one."""
        return self._tables[sequence].num_computed if sequence in self._tables else 0

    def rows(self, sequence: TokenSequence, start: int, stop: int) -> Rows:
        return Rows(self._rows, self._places(self._tables[sequence], start, stop))

    def release(self, sequence: TokenSequence) -> None:
        self._tables.pop(sequence, None)

    def _places(self, table: PageTable, start: int, stop: int) -> list[int]:
        pages = table.pages[self._group]
        return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in range(start, stop)]
