"""Weights in a GGUF file's codebook types. They keep the file's size, and are decoded whenever they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.codebook_readers import codebook_decoder, codebook_packing
from ...kernels.cpu import codebook_matmul, gguf_packing, integer_matmul, staging
from ...kernels.cpu.codebook_matmul import decoded_layout
from ...utils.weight_types import CodebookType, block_type_of
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from .codebook_tables import tables_of
from .gguf_blocks import pack_blocks
from .matrix import Matrix, Multiplier, Reading, Staging


@dataclass(eq=False)
class CodebookMatrix(Matrix):
    """`data` is [panel, block, word]."""

    is_exact = True
    data: NDArray[np.int32]
    num_inputs: int
    kind: CodebookType

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        kind = block_type_of(parts[0])
        assert isinstance(kind, CodebookType)
        return cls(pack_blocks(parts, codebook_packing(kind), pool, arena), parts[0].shape[1] * kind.num_weights, kind)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        return gguf_packing.unpack_gguf(self.data[panels], self.kind, codebook_packing(self.kind))

    def reading(self) -> Reading:
        return Reading(codebook_decoder(self.kind), tables_of(self.kind))

    def staging(self) -> Staging:
        options = staging.staging_arguments(decoded_layout(self.kind))
        return Staging(staging.stage_gguf, options, integer_matmul.STAGED_BYTES)

    def multiplier(self) -> Multiplier:
        methods = (codebook_matmul.codebook_method(self.kind),)
        return Multiplier(self.kind.name, methods, self.num_inputs, is_integer=True, side=tables_of(self.kind))
