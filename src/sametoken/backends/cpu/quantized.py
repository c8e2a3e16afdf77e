"""Weights rounded to 8 or 4 bits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .kernels import quantize
from .memory import Arena, round_up
from .program import Count, Program, Step
from .simd.vectors import LANES
from .thread_pool import ThreadPool
from .weights import PackedMatrix


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """`data` is [panel, group, word], laid out as `kernels.quantize` describes."""

    data: NDArray[np.int32]
    num_outputs: int
    num_inputs: int
    bits: int

    def lookup_step(self, ids: NDArray[np.int32], count: Count, *target: Any) -> Step:
        arguments = (ids, self.data, self.num_inputs, *target, self.data.shape[2], self.bits)
        return Step(quantize.embed_quantized.address(), arguments, count)

    def unpack(self, pool: ThreadPool) -> NDArray[np.float32]:
        ids, stride = np.arange(self.num_outputs, dtype=np.int32), round_up(self.num_inputs, quantize.GROUP)
        values = np.empty((self.num_outputs, stride), np.float32)
        pool.run(Program([self.lookup_step(ids, Count(len(ids)), values, stride)]))
        return values[:, : self.num_inputs]


def quantize_matrix(
    source: PackedMatrix, bits: int, pool: ThreadPool, arena: Arena, replacing: QuantizedMatrix | None
) -> QuantizedMatrix:
    shape = (len(source.data), round_up(source.depth, quantize.GROUP) // quantize.GROUP, quantize.group_words(bits))
    data = replacing.data if replacing else arena.take(shape, np.int32)
    entry, arguments = (
        quantize.quantize_weights.address(source.data.dtype),
        (source.data, source.depth, data, shape[2], bits),
    )
    pool.run(Program([Step(entry, arguments, Count(len(data)), scratch_floats=quantize.GROUP * LANES)]))
    return QuantizedMatrix(data, source.num_outputs, source.num_inputs, bits)
