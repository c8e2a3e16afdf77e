"""Weights that were stored as MXFP4. They are rearranged for the kernel, and never rounded again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...utils.dtypes import MXFP4, MXFP4_BLOCK
from .kernels.matmul import PANEL
from .kernels.mxfp4_matmul import GROUP_WORDS, SCALE_WORDS
from .memory import Arena
from .simd.vectors import LANES


@dataclass(frozen=True, eq=False)
class Mxfp4Matrix:
    """`data` is [panel, group, word], laid out as `kernels.mxfp4_matmul` describes."""

    data: NDArray[np.int32]

    @property
    def num_inputs(self) -> int:
        return int(self.data.shape[1] * MXFP4_BLOCK)

    def unpack(self) -> NDArray[Any]:
        num_panels, num_groups, _ = self.data.shape
        blocks = np.empty((num_panels, PANEL, num_groups), MXFP4)
        scales, codes = _fields(self.data)
        blocks["scale"], blocks["codes"] = (
            scales.reshape(num_panels, PANEL, num_groups),
            codes.copy().view(np.uint8).reshape(*blocks.shape, -1),
        )
        return blocks.reshape(-1, num_groups)


def pack_mxfp4(parts: Sequence[NDArray[Any]], arena: Arena, replacing: Mxfp4Matrix | None) -> Mxfp4Matrix:
    """The parts are [output, block], and their outputs add up to whole panels."""
    blocks = np.concatenate(parts).reshape(-1, PANEL, parts[0].shape[1])
    data = replacing.data if replacing else arena.take((len(blocks), blocks.shape[2], GROUP_WORDS), np.int32)
    scales, codes = _fields(data)
    scales[:] = blocks["scale"].reshape(scales.shape)
    codes[:] = np.ascontiguousarray(blocks["codes"]).view(np.int32)
    return Mxfp4Matrix(data)


def _fields(data: NDArray[np.int32]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Views: the scales as [panel, half, output, group], and the codes as [panel, output, group, word]."""
    scales = data[..., :SCALE_WORDS].view(np.uint8).reshape(*data.shape[:2], LANES, -1)[..., :2]
    codes = data[..., SCALE_WORDS:].reshape(*data.shape[:2], -1, PANEL)
    return scales.transpose(0, 3, 2, 1), codes.transpose(0, 3, 1, 2)
