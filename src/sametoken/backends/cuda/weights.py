"""Weights in GPU memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..floats import BFLOAT16, FLOAT16, FLOAT32
from .device import Device

TORCH_TYPES = {BFLOAT16: torch.bfloat16, FLOAT16: torch.float16, FLOAT32: torch.float32}


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector, or a matrix of [outputs, inputs]."""

    data: torch.Tensor
    dtype: np.dtype[Any]
    is_exact: bool = True

    def read(self, device: Device) -> NDArray[Any]:
        return device.fetch(self.data.view(torch.uint8)).view(self.dtype)


def half_type(parts: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """For values that no 16-bit type holds exactly: the more precise one, if its range allows."""
    return FLOAT16 if all(float(np.abs(part).max()) <= float(np.finfo(FLOAT16).max) for part in parts) else BFLOAT16


def upload(device: Device, parts: Sequence[NDArray[Any]], dtype: np.dtype[Any], replacing: Weight | None) -> Weight:
    values = np.concatenate([part.astype(dtype, copy=False) for part in parts])
    weight = replacing or Weight(device.empty(values.shape, TORCH_TYPES[dtype]), dtype)
    data = weight.data.view(TORCH_TYPES[dtype])  # an update may turn one 16-bit type into the other
    data.view(torch.uint8).copy_(torch.from_numpy(np.ascontiguousarray(values).view(np.uint8)))
    return Weight(data, dtype)
