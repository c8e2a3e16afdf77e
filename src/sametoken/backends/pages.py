"""The pages of one cache group, and the steps that write them."""

from typing import Any

import numpy as np

from ..errors import ModelError
from ..kernels import int8_cache, pages
from ..kernels.constants import PANEL
from ..kernels.int8_cache import MAX_HEAD_DIM
from .batch import SlotMapping
from .cache_spec import PAGE_SIZE, CacheGroup
from .steps import Array, Step, Strided, round_up
from .target import Target

_SYSTEM_PAGE_BYTES = 4096


def page_bytes(group: CacheGroup, dtype: np.dtype[Any]) -> int:
    """An odd number of 4 KiB, so that one head's pages do not all fall in the same sets of the CPU's caches.

    The slack also takes the kernels' reads past the last value.
    """
    used = group.num_layers * _layer_bytes(group, dtype)
    return round_up(used, 2 * _SYSTEM_PAGE_BYTES) + _SYSTEM_PAGE_BYTES


def _layer_bytes(group: CacheGroup, dtype: np.dtype[Any]) -> int:
    if dtype == np.int8 and group.latent_dim:
        raise ModelError(
            'kv_dtype="int8" is not supported with latent attention, whose cache is compressed already. Use "float16"'
        )
    if dtype == np.int8 and (group.head_dim % 2 or group.head_dim > MAX_HEAD_DIM):
        raise ModelError(f'kv_dtype="int8" needs an even head_dim of at most {MAX_HEAD_DIM}, not {group.head_dim}')
    scales = int8_cache.SCALE_BYTES if dtype == np.int8 else 0
    return group.layer_bytes(dtype.itemsize) + group.num_kv_heads * scales


class Pages:
    def __init__(self, target: Target, group: CacheGroup, num_pages: int, dtype: np.dtype[Any]) -> None:
        self._target, self.group, self.dtype = target, group, dtype
        self._page_stride = page_bytes(group, dtype) // dtype.itemsize
        self._data = target.allocate(num_pages * self._page_stride, dtype)

    def copy(self, source: int, target: int) -> None:
        self._target.copy(self.view(source), self.view(target))

    def view(self, page: int) -> Array:
        """Its bytes."""
        used = self.group.num_layers * _layer_bytes(self.group, self.dtype)
        return self._data[page * self._page_stride :].view(np.uint8)[:used]

    def layer(self, layer: int) -> tuple[Array, int, int]:
        """Where a layer starts in the first page, the pages' stride, and `head_dim`."""
        start = layer * _layer_bytes(self.group, self.dtype) // self.dtype.itemsize
        return self._data[start:], self._page_stride, self.group.head_dim

    def write_step(self, keys: Strided, values: Strided, layer: int, slots: SlotMapping, num_threads: int) -> Step:
        group = self.group
        arguments = (keys, values, *slots, *self.layer(layer), bool(group.latent_dim), keys.count.cell)
        grain = max(1, PAGE_SIZE * group.num_kv_heads // (2 * num_threads))
        return Step(
            pages.write_cache, arguments, keys.count, grain, group.num_kv_heads, round_up(group.head_dim, PANEL)
        )
