"""bfloat16 weights that are kept in 12 bits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.cpu import matmul, twelve_bits
from ...kernels.language.vectors import LANES
from ...utils.floats import BFLOAT16, narrowest
from ..cpu.memory import Arena
from ..cpu.program import Program
from ..cpu.thread_pool import ThreadPool
from ..steps import Count, Step, round_up
from .matrix import SAMPLE_PANELS, Matrix, Multiplier, Reading, Staging
from .weights import FloatMatrix, runs_of_panels

_MAX_EXCEPTIONS = 1 / 8  # of the lines. Each zero makes one, so a pruned matrix has more


@dataclass(eq=False)
class TwelveBitMatrix(Matrix):
    """`data` is [panel, word], and `side` holds the exceptions, laid out as `kernels.twelve_bits` describes."""

    is_exact = True
    data: NDArray[np.uint32]
    side: NDArray[np.int32]
    num_inputs: int

    @property
    def depth(self) -> int:
        return round_up(self.num_inputs, 2)

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Matrix:
        """Weights that would gain nothing stay floats, and so do those that replace floats.

        A matrix in twelve bits is updated in place, so that whatever shares it has the side that goes with its data.
        """
        if isinstance(replacing, FloatMatrix) or narrowest(parts) != BFLOAT16:
            return FloatMatrix.pack(parts, bits, pool, arena, replacing)
        heights, depth = list(map(len, parts)), round_up(parts[0].shape[1], 2)
        shape = (round_up(sum(heights), PANEL) // PANEL, twelve_bits.panel_words(depth))
        if isinstance(replacing, cls):
            matrix = replacing
        else:
            matrix = cls(arena.take(shape, np.uint32, heights), np.empty(0, np.int32), parts[0].shape[1])
        num_lines, num_used = shape[0] * depth // 2, np.zeros(1, np.int64)
        exceptions = np.empty(num_lines * LANES, np.int32)  # only the start of it is ever touched
        for panel, rows in runs_of_panels(parts, BFLOAT16):
            arguments = (rows, rows.strides[0], matrix.data[panel:].view(np.int32), depth, exceptions, num_used)
            count, scratch_floats = Count(len(rows) // PANEL), twelve_bits.PACKING_SCRATCH_FLOATS
            step = Step(twelve_bits.pack_twelve_bits, arguments, count, scratch_floats=scratch_floats)
            pool.run(Program([step]))
        if num_used[0] > _MAX_EXCEPTIONS * num_lines and matrix is not replacing:
            arena.give_back(matrix.data)
            return FloatMatrix.pack(parts, bits, pool, arena, None)
        matrix.side = arena.take((int(num_used[0]) * LANES,), np.int32)
        matrix.side[:] = exceptions[: len(matrix.side)]
        return matrix

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        data = self.data[panels]
        floats = FloatMatrix(np.empty((len(data), self.depth * PANEL), BFLOAT16), self.num_inputs)
        arguments = (data.view(np.int32), self.side, self.depth, floats.data)
        pool.run(Program([Step(twelve_bits.widen_twelve_bits, arguments, Count(len(data)))]))
        return floats.unpack(slice(None), pool)

    def reading(self) -> Reading:
        raise NotImplementedError("only the CPU packs weights in twelve bits, and it has kernels of their own")

    def staging(self) -> Staging:
        return Staging(matmul.stage)

    def multiplier(self) -> Multiplier:
        return Multiplier("twelve_bits", twelve_bits.twelve_bit_methods(), self.depth, side=self.side)

    def lookup_step(self, ids: NDArray[np.int32], count: Count, *target: Any) -> Step:
        return Step(
            twelve_bits.embed_twelve_bits, (ids, self.data.view(np.int32), self.side, self.depth, *target), count
        )

    def sample(self, num_inputs: int, pool: ThreadPool) -> Matrix:
        """Normal values have about as many exceptions as trained weights."""
        values = np.random.default_rng(0).standard_normal((SAMPLE_PANELS * PANEL, num_inputs), np.float32)
        return self.pack([values.astype(BFLOAT16)], None, pool, Arena(), None)
