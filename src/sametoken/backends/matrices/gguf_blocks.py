"""Weights in a GGUF file's quantised types. They are rearranged for the kernels, and never rounded again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.cpu import gguf_packing, integer_matmul, staging
from ...kernels.gguf_layouts import Packing, layout_of, packing_of
from ...kernels.layouts import decoder_of
from ...utils.weight_types import GgufType, block_type_of
from ..cpu.memory import Arena
from ..cpu.program import Program
from ..cpu.thread_pool import ThreadPool
from ..steps import Count, Step
from .matrix import Matrix, Multiplier, Reading, Staging
from .panels import whole_panels


@dataclass(eq=False)
class GgufMatrix(Matrix):
    """`data` is [panel, block, word], laid out as `kernels.gguf_layouts` describes."""

    is_exact = True
    data: NDArray[np.int32]
    num_inputs: int
    kind: GgufType

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        kind = block_type_of(parts[0])
        assert isinstance(kind, GgufType)
        return cls(pack_blocks(parts, packing_of(kind), pool, arena), parts[0].shape[1] * kind.num_weights, kind)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        return gguf_packing.unpack_gguf(self.data[panels], self.kind, packing_of(self.kind))

    def reading(self) -> Reading:
        return Reading(decoder_of(layout_of(self.kind)))

    def staging(self) -> Staging:
        options = staging.staging_arguments(layout_of(self.kind))
        return Staging(staging.stage_gguf, options, integer_matmul.STAGED_BYTES)

    def multiplier(self) -> Multiplier:
        return Multiplier(
            self.kind.name, integer_matmul.integer_methods(layout_of(self.kind)), self.num_inputs, is_integer=True
        )


def pack_blocks(parts: Sequence[NDArray[Any]], packing: Packing, pool: ThreadPool, arena: Arena) -> NDArray[np.int32]:
    """From the parts' [output, block] to [panel, block, word]."""
    num_outputs, num_blocks = sum(map(len, parts)), parts[0].shape[1]
    data = arena.take((-(-num_outputs // PANEL), num_blocks, packing.panel_words), np.int32, list(map(len, parts)))
    steps = []
    for panels, part in whole_panels(parts):
        arguments = (part, num_blocks, part.itemsize, data[panels], *packing)
        steps.append(Step(gguf_packing.pack_gguf, arguments, Count(len(part) // PANEL)))
    pool.run(Program(steps))
    return data
