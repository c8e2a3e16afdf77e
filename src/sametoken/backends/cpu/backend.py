"""`Backend` for the CPU."""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import machine
from ..choice import Choice, Pick
from ..interface import BlockOps, Capacity, Heads, Limits, Ops, Span
from . import limits
from .batch import Batch
from .batch_recorder import BatchRecorder
from .block import Block
from .buffers import Rows, place
from .cache import PagedCache, page_bytes
from .chooser import Chooser
from .memory import Arena
from .program import Program
from .quantized import QuantizedMatrix, quantize_matrix
from .team import Team
from .weights import PackedMatrix, PaddedVector, pack_matrix, pad_vector


class CpuBackend:
    name = "cpu"
    memory_name = "memory"
    max_weight_bytes = 4

    def __init__(self, num_threads: int, kv_dtype: str = "float32") -> None:
        self._kv_dtype = np.dtype(kv_dtype)
        self._team = Team(num_threads)
        self._arena = Arena()

    def available_bytes(self) -> int:
        return machine.available_bytes()

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: Any = None, bits: int | None = None
    ) -> PackedMatrix | QuantizedMatrix:
        if bits is None or bits == 32:
            return pack_matrix(parts, self._arena, replacing)
        return quantize_matrix(pack_matrix(parts, Arena(), None), bits, self._team, self._arena, replacing)

    def load_vector(self, values: NDArray[Any], replacing: PaddedVector | None = None) -> PaddedVector:
        return pad_vector(values, self._arena, replacing)

    def read_weight(self, weight: PackedMatrix | QuantizedMatrix | PaddedVector) -> NDArray[Any]:
        return weight.unpack(self._team) if isinstance(weight, QuantizedMatrix) else weight.unpack()

    def digest(self, weight: PackedMatrix | QuantizedMatrix | PaddedVector) -> bytes:
        digest = hashlib.sha256(f"{weight.data.dtype} {weight.data.shape}".encode())
        digest.update(weight.data.view("u1").data)
        return digest.digest()

    def page_bytes(self, num_layers: int, heads: Heads) -> int:
        return page_bytes(num_layers, heads, self._kv_dtype)

    def new_cache(self, num_layers: int, heads: Heads, num_pages: int) -> PagedCache:
        return PagedCache(num_layers, heads, num_pages, self._kv_dtype)

    def prepare(
        self, forward: Callable[[Ops], Rows], cache: PagedCache, capacity: Capacity
    ) -> Callable[[Sequence[Span]], Chooser]:
        batch = Batch(cache.heads, capacity)
        recorder = BatchRecorder(batch, cache, self._team.num_threads)
        logits = forward(recorder)
        program = Program(place(recorder.steps, logits))
        chooser = Chooser(self._team, logits)

        def run(spans: Sequence[Span]) -> Chooser:
            start = time.perf_counter()
            batch.fill(spans)
            self._team.run(program)
            chooser.pass_seconds = time.perf_counter() - start
            return chooser

        return run

    def prepare_block(
        self, forward: Callable[[BlockOps, Rows], Rows], shape: tuple[int, int], cache: PagedCache | None = None
    ) -> Block:
        return Block(forward, shape, cache, self._team)

    def seconds_taken(self, logits: Chooser) -> float:
        return logits.pass_seconds

    def read_logits(self, logits: Chooser, row: int) -> NDArray[Any]:
        return np.array(logits.logits.as_array()[row])

    def choose(self, logits: Chooser, choices: Sequence[Choice]) -> list[Pick]:
        return logits.choose(choices) if choices else []

    def measure_limits(self) -> Limits:
        probes = limits.Probes(self._team)
        return Limits(limits.sustained([probes.bandwidths() for _ in range(5)]), probes.flops())

    def close(self) -> None:
        self._team.close()
