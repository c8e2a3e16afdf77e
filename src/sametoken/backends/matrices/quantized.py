"""Weights rounded to 8 or 4 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels import embedding, layouts
from ...kernels.constants import GROUP, PANEL
from ...kernels.cpu import integer_matmul, quantize, staging
from ...kernels.language.vectors import LANES
from ...utils.floats import slices_of
from ..cpu.first_touch import SharedArena
from ..cpu.memory import Arena
from ..cpu.program import Program
from ..cpu.thread_pool import ThreadPool
from ..steps import Count, Step, round_up
from .matrix import Matrix, Multiplier, Reading, Staging
from .weights import FloatMatrix

_SLICE_VALUES = 1 << 24


@dataclass(eq=False)
class QuantizedMatrix(Matrix):
    """`data` is [panel, group, word], laid out as `kernels.layouts.BY_BITS` describes."""

    is_exact = False
    data: NDArray[np.int32]
    num_inputs: int
    bits: int

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        """A slice of rows is packed at a time, so that a large table needs no second copy."""
        assert bits
        heights, num_inputs, words = list(map(len, parts)), parts[0].shape[1], layouts.group_words(bits)
        shape = (-(-sum(heights) // PANEL), -(-num_inputs // GROUP), words)
        data = replacing.data if isinstance(replacing, cls) else arena.take(shape, np.int32, heights)
        num_panels = _SLICE_VALUES // (num_inputs * PANEL) + 1
        for number, pieces in enumerate(slices_of(parts, num_panels * PANEL)):
            source = FloatMatrix.pack(pieces, None, pool, SharedArena(pool), None)
            arguments = (source.data, source.depth, data[number * num_panels :], words, bits)
            pool.run(
                Program(
                    [Step(quantize.quantize_weights, arguments, Count(len(source.data)), scratch_floats=GROUP * LANES)]
                )
            )
        return cls(data, num_inputs, bits)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[np.float32]:
        ids = np.arange(len(self.data) * PANEL, dtype=np.int32).reshape(-1, PANEL)[panels].ravel()
        values = np.empty((len(ids), round_up(self.num_inputs, GROUP)), np.float32)
        pool.run(Program([self.lookup_step(ids, Count(len(ids)), values, values.shape[1])]))
        return values[:, : self.num_inputs]

    def reading(self) -> Reading:
        return Reading(layouts.decoder_of(layouts.BY_BITS[self.bits]), is_mixed=True)

    def staging(self) -> Staging:
        return Staging(staging.stage_quantized, (self.bits,), integer_matmul.STAGED_BYTES)

    def multiplier(self) -> Multiplier:
        layout = layouts.BY_BITS[self.bits]
        return Multiplier(
            layout.name, integer_matmul.integer_methods(layout), self.data.shape[1] * GROUP, is_integer=True
        )

    def lookup_step(self, ids: NDArray[np.int32], count: Count, *target: Any) -> Step:
        arguments = (ids, self.data, self.num_inputs, *target, self.data.shape[2], self.bits)
        return Step(embedding.embed_quantized, arguments, count, num_iterations=self.data.shape[1])
