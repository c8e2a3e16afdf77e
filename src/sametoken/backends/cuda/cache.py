"""The paged cache of keys and values, and the launches that write and read it."""

from typing import NamedTuple

import torch
from triton import next_power_of_2

from ..interface import PAGE_SIZE, Heads
from .device import Device
from .kernels import attention, rowwise
from .program import Count, Launch, Rows

_BLOCK_BYTES = 16384  # of keys. With the values and TF32's split, shared memory holds about four times that


class Places(NamedTuple):
    """For each row, the slot that it writes, which is also the last that it sees, and where its page table starts."""

    indices: torch.Tensor
    table_starts: torch.Tensor
    page_tables: torch.Tensor


class Bundles(NamedTuple):
    starts: torch.Tensor
    num_bundles: Count
    size: int


class PagedCache:
    def __init__(self, device: Device, num_layers: int, heads: Heads, num_pages: int, dtype: torch.dtype) -> None:
        self.heads, self.num_pages = heads, num_pages
        self._data = device.empty((num_layers, num_pages, 2, heads.num_kv, PAGE_SIZE, heads.width), dtype)
        self._lanes = max(16, next_power_of_2(heads.width))
        self._shape = {"NUM_KV": heads.num_kv, "WIDTH": heads.width, "LANES": self._lanes}

    def write(self, keys: Rows, values: Rows, layer: int, places: Places) -> Launch:
        arguments = (keys, values, *places, self._data[layer])
        return Launch(attention.write_cache, keys.count, rowwise.ROWS.value, self.heads.num_kv, arguments, self._shape)

    def attend(
        self, queries: Rows, y: Rows, layer: int, places: Places, bundles: Bundles, scale: float, window: int | None
    ) -> Launch:
        block = min(
            max(_BLOCK_BYTES // (self._lanes * self._data.dtype.itemsize), PAGE_SIZE), 64 if bundles.size == 16 else 32
        )
        arguments = (queries, y, bundles.starts, *places, self._data[layer], float(scale))
        constants = {"WINDOW": window, "GROUP": self.heads.group, "BUNDLE": bundles.size, "BLOCK": block}
        return Launch(attention.attend, bundles.num_bundles, 1, self.heads.num_kv, arguments, constants | self._shape)
