"""`Backend` for an NVIDIA GPU."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray

from ..choice import Choice, Pick
from ..floats import FLOAT32
from ..interface import PAGE_SIZE, BlockOps, Capacity, Heads, Limits, Ops
from . import chooser, device, limits
from .batch import BatchPass, Logits
from .block import BlockPass
from .cache import PagedCache
from .program import Rows
from .weights import TORCH_TYPES, Weight, half_type, upload


class CudaBackend:
    memory_name = "GPU memory"
    max_weight_bytes = 2

    def __init__(self, name: str, kv_dtype: str = "float32") -> None:
        self._device, self._kv_dtype = device.find_gpu(name), TORCH_TYPES[np.dtype(kv_dtype)]
        self.name = f"{self._device.model} with Triton {triton.__version__}"

    def available_bytes(self) -> int:
        return self._device.free_bytes()

    def load_matrix(self, parts: Sequence[NDArray[Any]], replacing: Any = None, bits: int | None = None) -> Weight:
        assert bits in (None, 32)
        with self._device.active():
            return upload(self._device, parts, FLOAT32 if bits else half_type(parts), replacing)

    def load_vector(self, values: NDArray[Any], replacing: Weight | None = None) -> Weight:
        with self._device.active():
            return upload(self._device, [values], FLOAT32, replacing)

    def read_weight(self, weight: Weight) -> NDArray[Any]:
        with self._device.active():
            return weight.read(self._device)

    def digest(self, weight: Weight) -> bytes:
        values = self.read_weight(weight)
        return hashlib.sha256(f"{values.dtype} {values.shape}".encode() + values.tobytes()).digest()

    def page_bytes(self, num_layers: int, heads: Heads) -> int:
        return int(num_layers * 2 * heads.num_kv * PAGE_SIZE * heads.width * self._kv_dtype.itemsize)

    def new_cache(self, num_layers: int, heads: Heads, num_pages: int) -> PagedCache:
        with self._device.active():
            return PagedCache(self._device, num_layers, heads, num_pages, self._kv_dtype)

    def prepare(self, forward: Callable[[Ops], Rows], cache: PagedCache, capacity: Capacity) -> BatchPass:
        with self._device.active():
            return BatchPass(self._device, forward, cache, capacity)

    def prepare_block(
        self, forward: Callable[[BlockOps, Rows], Rows], shape: tuple[int, int], cache: PagedCache | None = None
    ) -> BlockPass:
        with self._device.active():
            return BlockPass(self._device, forward, shape, cache, self._kv_dtype)

    def seconds_taken(self, logits: Logits) -> float | None:
        return logits.started.elapsed_time(logits.ended) / 1e3 if logits.ended.query() else None

    def read_logits(self, logits: Logits, row: int) -> NDArray[Any]:
        with self._device.active():
            return self._device.fetch(logits.rows[: logits.num_rows][row])

    def choose(self, logits: Logits, choices: Sequence[Choice]) -> list[Pick]:
        if not choices:
            return []
        with self._device.active():
            return chooser.choose(self._device, logits, choices)

    def measure_limits(self) -> Limits:
        with self._device.active():
            return limits.measure(self._device)

    def close(self) -> None:
        """It has no threads, and memory goes with the objects that hold it."""
