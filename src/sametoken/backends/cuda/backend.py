"""`Backend` for an NVIDIA GPU."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache_spec import CacheGroup, StateSpec
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from ..graph import Graph
from ..interface import Capacity, KVCache, Limits, Weights
from ..matrices.matrix import Stack
from ..matrices.packing import pack_stack
from ..matrices.weights import PaddedVector, pad_vector
from ..pages import Pages, page_bytes
from ..states import States, slot_bytes
from .device import find_gpu
from .passes import CudaBatchPass, CudaFixedPass
from .target import CudaTarget
from .weights import download_slices, upload_stack, upload_vector

_ALL_ROWS = 1 << 40


class CudaBackend:
    memory_name = "GPU memory"

    def __init__(self, name: str, kv_dtype: str = "float32", num_threads: int | None = None) -> None:
        """The threads are the CPU's, which pack and quantise weights."""
        self._device, self._kv_dtype, self._num_threads = find_gpu(name), np.dtype(kv_dtype), num_threads
        self._target, self.name = CudaTarget(self._device), self._device.model

    @functools.cached_property
    def _pool(self) -> ThreadPool:
        return ThreadPool(self._num_threads)

    def available_bytes(self) -> int:
        return self._device.free_bytes()

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: Stack | None = None, bits: int | None = None
    ) -> Stack:
        return upload_stack(self._device, pack_stack(parts, bits, self._pool, Arena()), replacing)

    def load_vector(self, values: NDArray[Any], replacing: PaddedVector | None = None) -> PaddedVector:
        return upload_vector(self._device, pad_vector(values, Arena(), None), replacing)

    def read_weight(self, weight: Stack | PaddedVector) -> NDArray[Any]:
        (values,) = self.read_slices(weight, _ALL_ROWS)
        return values

    def read_slices(self, weight: Stack | PaddedVector, num_rows: int) -> Iterator[NDArray[Any]]:
        return download_slices(self._device, weight, num_rows, self._pool)

    def is_exact(self, weight: Stack | PaddedVector) -> bool:
        return weight.is_exact

    def page_bytes(self, group: CacheGroup) -> int:
        return page_bytes(group, self._kv_dtype)

    def allocate_pages(self, group: CacheGroup, num_pages: int) -> Pages:
        return Pages(self._target, group, num_pages, self._kv_dtype)

    def copy_page(self, pages: Pages, source: int, target: int) -> None:
        pages.copy(source, target)

    def slot_bytes(self, specs: Sequence[StateSpec]) -> int:
        return slot_bytes(specs)

    def allocate_states(self, specs: Sequence[StateSpec], num_slots: int) -> States:
        return States(self._target, specs, num_slots)

    def compile(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> CudaBatchPass:
        return CudaBatchPass(self._target, graph, weights, cache, capacity)

    def compile_fixed(self, graph: Graph, weights: Weights, cache: KVCache | None = None) -> CudaFixedPass:
        return CudaFixedPass(self._target, graph, weights, cache)

    def measure_limits(self) -> Limits:
        raise NotImplementedError

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.close()
