"""`Backend` for an NVIDIA GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from ...errors import ModelError
from ..cache_spec import PAGE_SIZE, CacheGroup, StateSpec
from ..floats import FLOAT32, narrowest
from ..graph import Graph
from ..interface import Capacity, KVCache, Limits, Weights
from . import device, limits
from .cache import Pages
from .lowering import missing_kernel
from .passes import CudaBatchPass, CudaFixedPass
from .weights import TORCH_TYPES, Weight, half_type, upload


class CudaBackend:
    memory_name = "GPU memory"
    max_weight_bytes = 2

    def __init__(self, name: str, kv_dtype: str = "float32") -> None:
        self._device, self._kv_dtype = device.find_gpu(name), TORCH_TYPES[np.dtype(kv_dtype)]
        self.name = f"{self._device.model} with Triton {triton.__version__}"

    def available_bytes(self) -> int:
        return self._device.free_bytes()

    def lacks(self, graph: Graph) -> list[str]:
        return list(dict.fromkeys(filter(None, map(missing_kernel, graph.ops))))

    def load_matrix(self, parts: Sequence[NDArray[Any]], replacing: Any = None, bits: int | None = None) -> Weight:
        assert bits in (None, 32)
        exact_type = FLOAT32 if bits else narrowest(parts)
        dtype = half_type(parts) if exact_type == FLOAT32 and not bits else exact_type
        with self._device.active():
            return replace(upload(self._device, parts, dtype, replacing), is_exact=dtype == exact_type)

    def load_vector(self, values: NDArray[Any], replacing: Weight | None = None) -> Weight:
        with self._device.active():
            return upload(self._device, [values], FLOAT32, replacing)

    def read_weight(self, weight: Weight) -> NDArray[Any]:
        with self._device.active():
            return weight.read(self._device)

    def read_slices(self, weight: Weight, num_rows: int) -> Iterator[NDArray[Any]]:
        for rows in weight.data.split(num_rows) if weight.data.ndim > 1 else [weight.data]:
            yield self.read_weight(Weight(rows, weight.dtype))

    def is_exact(self, weight: Weight) -> bool:
        return weight.is_exact

    def page_bytes(self, group: CacheGroup) -> int:
        return int(group.num_layers * 2 * group.num_kv_heads * PAGE_SIZE * group.head_dim * self._kv_dtype.itemsize)

    def allocate_pages(self, group: CacheGroup, num_pages: int) -> Pages:
        with self._device.active():
            return Pages(self._device, group, num_pages, self._kv_dtype)

    def copy_page(self, pages: Pages, source: int, target: int) -> None:
        with self._device.active():
            pages.copy(source, target)

    def slot_bytes(self, specs: Sequence[StateSpec]) -> int:
        raise ModelError("device='cuda' has no kernel for recurrent layers")

    def allocate_states(self, specs: Sequence[StateSpec], num_slots: int) -> Any:
        raise ModelError("device='cuda' has no kernel for recurrent layers")

    def compile(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> CudaBatchPass:
        with self._device.active():
            return CudaBatchPass(self._device, graph, weights, cache, capacity)

    def compile_fixed(self, graph: Graph, weights: Weights, cache: KVCache | None = None) -> CudaFixedPass:
        with self._device.active():
            return CudaFixedPass(self._device, graph, weights, cache, self._kv_dtype)

    def measure_limits(self) -> Limits:
        with self._device.active():
            return limits.measure(self._device)

    def close(self) -> None:
        """It has no threads, and memory goes with the objects that hold it."""
