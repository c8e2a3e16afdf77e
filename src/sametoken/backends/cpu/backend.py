"""`Backend` for the CPU."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.language.cpu import target
from ...utils import machine
from ...utils.disk_entry import Bytes, Entry
from ...utils.floats import BFLOAT16, narrowest
from ..base import BaseBackend
from ..graph import Graph
from ..interface import Capacity, KVCache, Limits, Weights
from ..matrices import export
from ..matrices.matrix import Matrix, Stack
from ..matrices.packing import pack_stack
from ..matrices.twelve_bits import TwelveBitMatrix
from ..matrices.weights import FloatMatrix, PaddedVector, pad_vector
from . import limits
from .first_touch import SharedArena
from .memory import reservable_bytes
from .passes import CpuBatchPass, CpuFixedPass
from .target import CpuTarget
from .thread_pool import ThreadPool
from .tuning import tuner


class CpuBackend(BaseBackend):
    name = "cpu"
    memory_name = "memory"

    def __init__(self, num_threads: int | None, kv_dtype: str = "float32", *, tunes: bool = True) -> None:
        """Unless it `tunes`, it never stops to measure which kernels are the fastest."""
        super().__init__(CpuTarget(), kv_dtype)
        self._num_threads, self._tunes = num_threads, tunes
        self._bfloat16_packing: type[Matrix] | None = None if tunes else FloatMatrix

    @functools.cached_property
    def _pool(self) -> ThreadPool:
        """It needs kernels, which a backend that is only asked for sizes must not compile."""
        return ThreadPool(self._num_threads)

    @functools.cached_property
    def _arena(self) -> SharedArena:
        return SharedArena(self._pool)

    def available_bytes(self) -> int:
        return min(machine.available_bytes(), reservable_bytes())

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: Stack | None = None, bits: int | None = None
    ) -> Stack:
        old = replacing.matrices[0] if replacing and replacing.matrices[0].data.flags.writeable else None
        class_for_floats = (lambda run: TwelveBitMatrix) if isinstance(old, TwelveBitMatrix) else self._float_packing
        return pack_stack(parts, bits, self._pool, self._arena, old, class_for_floats)

    def _float_packing(self, parts: Sequence[NDArray[Any]]) -> type[Matrix]:
        """The first large matrix decides for all. Models load their largest first."""
        is_large = 2 * sum(part.size for part in parts) >= tuner.MIN_BYTES or self._pool.is_dry
        if not self._bfloat16_packing and is_large and narrowest([parts[0][:PANEL]]) == BFLOAT16:
            self._bfloat16_packing = tuner.bfloat16_packing(self._pool)
        return self._bfloat16_packing or FloatMatrix

    def load_vector(self, values: NDArray[Any], replacing: PaddedVector | None = None) -> PaddedVector:
        return pad_vector(values, self._arena, replacing if replacing and replacing.data.flags.writeable else None)

    def read_slices(self, weight: Stack | PaddedVector, num_rows: int) -> Iterator[NDArray[Any]]:
        return weight.slices(num_rows, self._pool)

    def download(self, weights: Sequence[Stack | PaddedVector]) -> Sequence[Stack | PaddedVector]:
        return weights

    @property
    def export_format(self) -> str:
        return f"{target.TRIPLE} {target.CPU_NAME} {target.CPU_FEATURES}"

    @property
    def preferred_packing(self) -> str:
        return "twelve bits" if tuner.prefers_twelve_bits(self._pool) else "plain"

    def read_memory(self, view: Any) -> Bytes:
        return cast(Bytes, view.copy())

    def write_memory(self, view: Any, data: Bytes) -> None:
        view[:] = data

    def export_weights(self, weights: Sequence[Stack | PaddedVector]) -> Entry:
        return export.export_weights(weights)

    def import_weights(self, entry: Entry) -> Sequence[Stack | PaddedVector]:
        return export.import_weights(entry)

    def compile(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> CpuBatchPass:
        self._tune_for(weights)
        return CpuBatchPass(graph, weights, cache, capacity, self._pool)

    def compile_fixed(self, graph: Graph, weights: Weights, cache: KVCache | None = None) -> CpuFixedPass:
        self._tune_for(weights)
        return CpuFixedPass(graph, weights, cache, self._pool)

    def _tune_for(self, weights: Weights) -> None:
        if self._tunes:
            stacks = (each for each in weights.values() if isinstance(each, Stack))
            tuner.tune_for({matrix for stack in stacks for matrix in stack.matrices}, self._pool)

    def measure_limits(self) -> Limits:
        probes = limits.Probes(self._pool)
        return Limits(limits.sustained([probes.bandwidths() for _ in range(5)]), probes.flops(), probes.integer_ops())

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.close()
