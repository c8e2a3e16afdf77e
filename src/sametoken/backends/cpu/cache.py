"""The paged cache of keys and values, and the steps that write and read it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..interface import PAGE_SIZE, Heads
from .buffers import Rows
from .kernels import attention
from .memory import allocate, round_up
from .program import Count, Step

_SYSTEM_PAGE_BYTES = 4096


def page_bytes(num_layers: int, heads: Heads, dtype: np.dtype[Any]) -> int:
    """An odd number of 4 KiB, so that one head's pages do not all fall in the same sets of the CPU's caches.

    The slack also takes the kernels' reads past the last value.
    """
    used = num_layers * heads.num_kv * 2 * PAGE_SIZE * heads.width * dtype.itemsize
    return round_up(used, 2 * _SYSTEM_PAGE_BYTES) + _SYSTEM_PAGE_BYTES


class Places(NamedTuple):
    """For each row, the slot that it writes, which is also the last that it sees, and where its page table starts."""

    indices: NDArray[np.int32]
    table_starts: NDArray[np.int32]
    page_tables: NDArray[np.int32]


class Bundles(NamedTuple):
    """The runs of queries that share a reading of the pages, as `kernels.attention` describes."""

    starts: NDArray[np.int32]
    num_bundles: Count


class PagedCache:
    def __init__(self, num_layers: int, heads: Heads, num_pages: int, dtype: np.dtype[Any]) -> None:
        self.heads, self.num_pages = heads, num_pages
        self._page_stride = page_bytes(num_layers, heads, dtype) // dtype.itemsize
        self._data = allocate(num_pages * self._page_stride, dtype)

    def write_step(self, keys: Rows, values: Rows, layer: int, places: Places) -> Step:
        """One task has all of a head's rows, because the rows of a page share their cache lines."""
        entry, arguments = attention.write_cache.address(self._data.dtype), (keys, values, *places, *self._layer(layer))
        return Step(entry, arguments, keys.count, len(places.indices), self.heads.num_kv)

    def attend_step(
        self, queries: Rows, y: Rows, layer: int, places: Places, bundles: Bundles, scale: float, *lengths: int
    ) -> Step:
        """`lengths` are the longest sequence's, and perhaps a window's."""
        heads, entry = self.heads, attention.attend.address(self._data.dtype)
        options = (heads.group, min(lengths), float(scale))
        arguments = (queries, y, bundles.starts, *places, *self._layer(layer), *options)
        return Step(
            entry, arguments, bundles.num_bundles, 1, heads.num_kv, attention.scratch_floats(heads.width, lengths[0])
        )

    def _layer(self, layer: int) -> tuple[NDArray[Any], int, int]:
        start = layer * self.heads.num_kv * 2 * PAGE_SIZE * self.heads.width
        return self._data[start:], self._page_stride, self.heads.width
