"""Weights that safetensors files hold as MXFP4. They are rearranged for the kernel, and never rounded again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.cpu import matmul
from ...kernels.cpu.mxfp4_matmul import MXFP4_METHOD
from ...kernels.float_readers import MXFP4_GROUP_WORDS, MXFP4_READER, MXFP4_SCALE_WORDS
from ...kernels.language.vectors import LANES
from ...utils.weight_types import MXFP4
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from .matrix import Matrix, Multiplier, Reading, Staging

_BLOCK = np.dtype([("scale", np.uint8), ("codes", np.int32, 4)])


@dataclass(eq=False)
class Mxfp4Matrix(Matrix):
    """`data` is [panel, group, word], laid out as `kernels.float_readers` describes. Its outputs fill whole panels."""

    is_exact = True
    data: NDArray[np.int32]
    num_inputs: int

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        num_groups = parts[0].shape[1]
        blocks = np.concatenate(parts).view(_BLOCK).reshape(-1, PANEL, num_groups)
        data = (
            replacing.data
            if isinstance(replacing, cls)
            else arena.take((len(blocks), num_groups, MXFP4_GROUP_WORDS), np.int32)
        )
        scales, codes = _fields(data)
        scales[:], codes[:] = blocks["scale"].reshape(scales.shape), blocks["codes"]
        return cls(data, num_groups * MXFP4.num_weights)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        scales, codes = _fields(self.data[panels])
        blocks = np.empty(codes.shape[:-1], _BLOCK)
        blocks["scale"], blocks["codes"] = scales.reshape(blocks.shape), codes
        return blocks.reshape(-1, self.data.shape[1]).view(MXFP4.dtype)

    def reading(self) -> Reading:
        return Reading(MXFP4_READER)

    def staging(self) -> Staging:
        return Staging(matmul.stage)

    def multiplier(self) -> Multiplier:
        return Multiplier("widened_mxfp4", (MXFP4_METHOD,), self.num_inputs)


def _fields(data: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Views: the scales as [panel, half, output, group], and the codes as [panel, output, group, word]."""
    scales = data[..., :MXFP4_SCALE_WORDS].view(np.uint8).reshape(*data.shape[:2], LANES, -1)[..., :2]
    codes = data[..., MXFP4_SCALE_WORDS:].reshape(*data.shape[:2], -1, PANEL)
    return scales.transpose(0, 3, 2, 1), codes.transpose(0, 3, 1, 2)
