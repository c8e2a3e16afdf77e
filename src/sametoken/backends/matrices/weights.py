"""Float weights in the layout that the kernels read. It is the same on every CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.cpu import float_packing, matmul
from ...kernels.cpu.walk import LINE_BYTES
from ...kernels.float_readers import FLOAT_READERS
from ...kernels.language.vectors import LANES
from ...utils.floats import BFLOAT16, FLOAT16, FLOAT32, chunks, narrowest
from ..cpu.memory import Arena
from ..cpu.program import Program
from ..cpu.thread_pool import ThreadPool
from ..steps import Array, Count, Step, round_up
from .matrix import Matrix, Multiplier, Reading, Staging

_FORMS = {BFLOAT16: float_packing.AS_PAIRS, FLOAT16: float_packing.AS_SHORTS, FLOAT32: float_packing.AS_WORDS}


@dataclass(eq=False)
class FloatMatrix(Matrix):
    """Padded with zeros to whole panels and an even depth, and laid out as `kernels.float_readers` describes."""

    is_exact = True
    data: NDArray[Any]
    num_inputs: int

    @property
    def depth(self) -> int:
        return round_up(self.num_inputs, 2)

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        dtype, heights, num_inputs = narrowest(parts), list(map(len, parts)), parts[0].shape[1]
        depth = round_up(num_inputs, 2)
        shape = (round_up(sum(heights), PANEL) // PANEL, depth * PANEL)
        data = replacing.data if replacing and replacing.data.dtype == dtype else arena.take(shape, dtype, heights)
        for panel, rows in runs_of_panels(parts, dtype):
            arguments = (rows, rows.strides[0], data[panel:].view(np.int32), depth * dtype.itemsize // 4, _FORMS[dtype])
            count, scratch_floats = Count(len(rows) // PANEL), float_packing.SCRATCH_FLOATS
            pool.run(Program([Step(float_packing.pack_floats, arguments, count, scratch_floats=scratch_floats)]))
        return cls(data, num_inputs)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        words = _panels(self.data[panels]).transpose(0, 2, 4, 1, 3)
        return words.copy().reshape(len(words) * PANEL, -1).view(self.data.dtype)[:, : self.num_inputs]

    def reading(self) -> Reading:
        return Reading(FLOAT_READERS[self.data.dtype])

    def staging(self) -> Staging:
        return Staging(matmul.stage)

    def multiplier(self) -> Multiplier:
        return Multiplier(self.data.dtype.name, (matmul.float_method(self.data.dtype),), self.depth)


def runs_of_panels(parts: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each run's first panel and its rows, contiguous and padded to whole vectors. Any copies are small."""
    if any(len(part) % PANEL for part in parts[:-1]):
        parts = [np.concatenate([part.astype(dtype) for part in parts])]
    panel, padding = 0, -parts[0].shape[1] % (LINE_BYTES // dtype.itemsize)
    for part in parts:
        num_ready = len(part) // PANEL * PANEL * (part.dtype == dtype and part.flags.c_contiguous and not padding)
        for rows in filter(
            len, [part[:num_ready], *(chunks([part[num_ready:]], PANEL) if num_ready < len(part) else ())]
        ):
            if len(rows) % PANEL or padding:
                rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, padding)))
            yield panel, np.ascontiguousarray(rows, dtype)
            panel += len(rows) // PANEL


@dataclass(frozen=True, eq=False)
class PaddedVector:
    is_exact = True
    data: Array
    width: int

    def slices(self, num_rows: int, pool: ThreadPool) -> Iterator[NDArray[Any]]:
        yield self.data[: self.width].copy()


def pad_vector(values: NDArray[Any], arena: Arena, replacing: PaddedVector | None) -> PaddedVector:
    data = replacing.data if replacing else arena.take((round_up(len(values), LANES),), FLOAT32)
    data[: len(values)] = values
    return PaddedVector(data, len(values))


def _panels(data: NDArray[Any]) -> NDArray[Any]:
    """[panel, pair of inputs, half, input, lane]. A pair of bfloat16 is one word, which interleaves the two."""
    words = data.view(np.uint16 if data.dtype == FLOAT16 else np.uint32)
    return words.reshape(len(data), data.shape[1] // (2 * PANEL), 2, -1, LANES)
