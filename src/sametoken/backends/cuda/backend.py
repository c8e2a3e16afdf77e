"""`Backend` for an NVIDIA GPU."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...utils.disk_entry import Bytes, Entry
from ..base import BaseBackend
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from ..graph import Graph
from ..interface import Capacity, KVCache, Limits, Weights
from ..matrices import export
from ..matrices.matrix import Stack
from ..matrices.packing import pack_stack
from ..matrices.weights import PaddedVector, pad_vector
from .device import find_gpu
from .export import DeviceBytes, download_weight
from .limits import measure_limits
from .passes import CudaBatchPass, CudaFixedPass
from .step_queue import StepQueue
from .target import CudaTarget
from .weights import download_slices, upload_stack, upload_vector


class CudaBackend(BaseBackend):
    memory_name = "GPU memory"
    export_format = "cuda"
    preferred_packing = "plain"
    _target: CudaTarget

    def __init__(self, name: str, kv_dtype: str = "float32", num_threads: int | None = None) -> None:
        """The threads are the CPU's, which pack and quantise weights."""
        self._device, self._num_threads = find_gpu(name), num_threads
        self.name = self._device.model
        super().__init__(CudaTarget(self._device), kv_dtype)

    @functools.cached_property
    def _pool(self) -> ThreadPool:
        return ThreadPool(self._num_threads)

    @functools.cached_property
    def _queue(self) -> StepQueue:
        return StepQueue(self._device)

    def read_memory(self, view: Any) -> Bytes:
        return self._device.download(view)

    def write_memory(self, view: Any, data: Bytes) -> None:
        self._device.upload(data, view)

    def available_bytes(self) -> int:
        return self._device.free_bytes()

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: Stack | None = None, bits: int | None = None
    ) -> Stack:
        return upload_stack(self._device, pack_stack(parts, bits, self._pool, Arena()), replacing)

    def load_vector(self, values: NDArray[Any], replacing: PaddedVector | None = None) -> PaddedVector:
        return upload_vector(self._device, pad_vector(values, Arena(), None), replacing)

    def read_slices(self, weight: Stack | PaddedVector, num_rows: int) -> Iterator[NDArray[Any]]:
        return download_slices(self._device, weight, num_rows, self._pool)

    def download(self, weights: Sequence[Stack | PaddedVector]) -> list[Stack | PaddedVector]:
        """Copies that a CPU backend can compute with."""
        arena = Arena()
        return [download_weight(self._device, each, arena) for each in weights]

    def export_weights(self, weights: Sequence[Stack | PaddedVector]) -> Entry:
        entry = export.export_weights(weights)
        arrays: list[Any] = [
            each if isinstance(each, np.ndarray) else DeviceBytes(self._device, each) for each in entry.arrays
        ]
        return entry._replace(arrays=arrays)

    def import_weights(self, entry: Entry) -> Sequence[Stack | PaddedVector]:
        return [
            upload_stack(self._device, each) if isinstance(each, Stack) else upload_vector(self._device, each)
            for each in export.import_weights(entry)
        ]

    def compile(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> CudaBatchPass:
        return CudaBatchPass(self._target, self._queue, graph, weights, cache, capacity)

    def compile_fixed(self, graph: Graph, weights: Weights, cache: KVCache | None = None) -> CudaFixedPass:
        return CudaFixedPass(self._target, self._queue, graph, weights, cache)

    def measure_limits(self) -> Limits:
        return measure_limits(self._device)

    def close(self) -> None:
        vars(self).pop("_queue", None)
        self._device.before_next_work = None
        if "_pool" in vars(self):
            self._pool.close()
