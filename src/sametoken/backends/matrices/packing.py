"""Packs the parts of a weight, each run of them in the class of matrix that suits its type."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from ...utils.scaled_blocks import stacking_key
from ...utils.weight_types import CODEBOOK_TYPES, GGUF_TYPES, MXFP4, BlockType, block_type_of
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from . import scaled_blocks
from .codebook_blocks import CodebookMatrix
from .gguf_blocks import GgufMatrix
from .matrix import Matrix, Stack
from .mxfp4 import Mxfp4Matrix
from .quantized import QuantizedMatrix
from .weights import FloatMatrix

_BY_BLOCK_TYPE: dict[BlockType, type[Matrix]] = {
    MXFP4: Mxfp4Matrix,
    **dict.fromkeys(GGUF_TYPES.values(), GgufMatrix),
    **dict.fromkeys(CODEBOOK_TYPES.values(), CodebookMatrix),
    **scaled_blocks.MATRIX_CLASSES,
}
_BY_BITS: dict[int, type[Matrix]] = {32: FloatMatrix, 8: QuantizedMatrix, 4: QuantizedMatrix}


def pack_stack(
    parts: Sequence[NDArray[Any]],
    bits: int | None,
    pool: ThreadPool,
    arena: Arena,
    replacing: Matrix | None = None,
    class_for_floats: Callable[[Sequence[NDArray[Any]]], type[Matrix]] = lambda parts: FloatMatrix,
) -> Stack:
    matrices, starts = [], [0]
    for _, group in itertools.groupby(parts, stacking_key):
        run = list(group)
        if block_type := block_type_of(run[0]):
            kind = _BY_BLOCK_TYPE[block_type]
        else:
            kind = _BY_BITS[bits] if bits else class_for_floats(run)
        matrices.append(kind.pack(run, bits, pool, arena, replacing))
        starts.append(starts[-1] + sum(map(len, run)))
    return Stack(tuple(matrices), tuple(itertools.starmap(range, itertools.pairwise(starts))))
