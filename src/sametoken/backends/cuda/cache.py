"""The pages of one cache group, and the launches that write and read them."""

from collections.abc import Callable

import torch
from triton import next_power_of_2

from ..batch import QueryTiles, SlotMapping
from ..cache_spec import PAGE_SIZE, CacheGroup
from .device import Device
from .kernels import attention, rowwise
from .program import Count, Launch, Strided

_BLOCK_BYTES = 16384  # of keys. With the values and TF32's split, shared memory holds about four times that


class Pages:
    def __init__(self, device: Device, group: CacheGroup, num_pages: int, dtype: torch.dtype) -> None:
        self._group = group
        self._data = device.empty(
            (group.num_layers, num_pages, 2, group.num_kv_heads, PAGE_SIZE, group.head_dim), dtype
        )
        self._lanes = max(16, next_power_of_2(group.head_dim))
        self._shape = {"NUM_KV_HEADS": group.num_kv_heads, "HEAD_DIM": group.head_dim, "LANES": self._lanes}

    def copy(self, source: int, target: int) -> None:
        self._data[:, target] = self._data[:, source]

    def write(self, keys: Strided, values: Strided, layer: int, slots: SlotMapping) -> Launch:
        arguments, num_parts = (keys, values, *slots, self._data[layer]), self._group.num_kv_heads
        return Launch(attention.write_cache, keys.count, rowwise.ROWS.value, num_parts, arguments, self._shape)

    def attend(
        self,
        queries: Strided,
        y: Strided,
        layer: int,
        slots: SlotMapping,
        tiles: QueryTiles,
        max_tiles: Callable[[int], int],
        scale: float,
    ) -> Launch:
        group, fitting_keys = self._group, _BLOCK_BYTES // (self._lanes * self._data.dtype.itemsize)
        constants = self._shape | {
            "WINDOW": group.sliding_window,
            "QUERIES_PER_KV": queries.data.shape[1] // (group.num_kv_heads * group.head_dim),
            "QUERY_TILE": tiles.size,
            "BLOCK": min(max(fitting_keys, PAGE_SIZE), 64 if tiles.size == 16 else 32),
        }
        arguments = (queries, y, tiles.starts, *slots, self._data[layer], float(scale))
        return Launch(attention.attend, Count(tiles.count, max_tiles), 1, group.num_kv_heads, arguments, constants)
