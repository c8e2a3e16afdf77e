"""Float weights in the layout that the kernels read. It is the same on every CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..floats import FLOAT16, FLOAT32, chunks, narrowest
from .kernels import matmul
from .kernels.matmul import PANEL
from .matrix import Matrix, Multiplier, Staging
from .memory import Arena, round_up
from .program import Count, Step
from .simd.vectors import LANES
from .thread_pool import ThreadPool


@dataclass(eq=False)
class FloatMatrix(Matrix):
    """Padded with zeros to whole panels and an even depth, and laid out as `kernels.matmul` describes."""

    is_exact = True
    data: NDArray[Any]
    num_inputs: int

    @property
    def depth(self) -> int:
        return round_up(self.num_inputs, 2)

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Self | None
    ) -> Self:
        dtype, heights, num_inputs = narrowest(parts), list(map(len, parts)), parts[0].shape[1]
        depth = round_up(num_inputs, 2)
        shape = (round_up(sum(heights), PANEL) // PANEL, depth * PANEL)
        data = replacing.data if replacing and replacing.data.dtype == dtype else arena.take(shape, dtype, heights)
        if any(len(part) % PANEL for part in parts[:-1]):
            parts = [np.concatenate([part.astype(dtype) for part in parts])]
        panels, panel = _panels(data), 0
        for chunk in chunks(parts, PANEL):
            if len(chunk) % PANEL or num_inputs < depth:
                chunk = np.pad(chunk, ((0, -len(chunk) % PANEL), (0, depth - num_inputs)))
            words = np.ascontiguousarray(chunk, dtype).view(panels.dtype)
            rows = words.reshape(len(chunk) // PANEL, 2, LANES, depth // 2, -1)
            panels[panel : panel + len(rows)] = rows.transpose(0, 3, 1, 4, 2)
            panel += len(rows)
        return cls(data, num_inputs)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        words = _panels(self.data[panels]).transpose(0, 2, 4, 1, 3)
        return words.copy().reshape(len(words) * PANEL, -1).view(self.data.dtype)[:, : self.num_inputs]

    def staging(self) -> Staging:
        return Staging(matmul.stage)

    def multiplier(self) -> Multiplier:
        return Multiplier(matmul.matmul.address(self.data.dtype), self.depth)

    def lookup_step(self, ids: NDArray[np.int32], count: Count, *target: Any) -> Step:
        return Step(matmul.embed.address(self.data.dtype), (ids, self.data, self.depth, *target), count)


@dataclass(frozen=True, eq=False)
class PaddedVector:
    is_exact = True
    data: NDArray[np.float32]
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
