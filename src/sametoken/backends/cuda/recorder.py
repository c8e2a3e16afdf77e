"""`RowOps` for the GPU. Each call adds a launch to a list and computes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from ..interface import Activation, Linear, Norm
from .device import Device
from .kernels import rowwise
from .kernels.matmul import matmul
from .program import Buffer, Count, Launch, Rows
from .weights import Weight

_ALIGNMENT = 16
_MATMUL_ROWS = 64


class Recorder:
    def __init__(self, device: Device, max_rows: int) -> None:
        self.launches: list[Launch] = []
        self._device, self._max_rows = device, max_rows

    def linear(self, x: Rows, layer: Linear) -> Rows:
        matrix, y = layer.matrix, self._new(x.count, layer.matrix.num_outputs)
        assert x.width == matrix.num_inputs
        columns, depth, num_stages = _matmul_tile(matrix)
        shape = {
            "NUM_OUTPUTS": y.width,
            "NUM_INPUTS": x.width,
            "ROWS": _MATMUL_ROWS,
            "COLUMNS": columns,
            "DEPTH": depth,
        }
        arguments, constants = (x, y, matrix.data, layer.bias and layer.bias.data), {**shape, "num_stages": num_stages}
        num_parts = cdiv(y.width, columns)
        launch = Launch(matmul, x.count, _MATMUL_ROWS, num_parts, arguments, constants, matrix.data.dtype)
        self.launches.append(replace(launch, if_wider={"num_stages": 2}))  # more would not fit in shared memory
        return y

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        y, width = self._new(x.count, x.width), len(norm.weight.data)
        arguments = (x, y, norm.weight.data, norm.bias and norm.bias.data, float(norm.epsilon))
        shape = {
            "WIDTH": width,
            "LANES": next_power_of_2(width),
            "num_warps": min(8, next_power_of_2(cdiv(width, 256))),
        }
        constants = {"CENTERED": norm.centered, **shape}
        self.launches.append(Launch(rowwise.normalize, x.count, 1, x.width // width, arguments, constants))
        return y

    def activate(self, x: Rows, activation: Activation, factor: Rows | None = None) -> Rows:
        factors = (factor,) if factor else (None, 0)
        return self._by_tile(rowwise.activate, x.count, x.width, x, *factors, KIND=activation)

    def add(self, a: Rows, b: Rows) -> Rows:
        assert a.count is b.count
        assert a.width == b.width
        return self._by_tile(rowwise.add, a.count, a.width, a, b)

    def scale(self, x: Rows, factor: float) -> Rows:
        return self._by_tile(rowwise.scale, x.count, x.width, x, float(factor))

    def split(self, x: Rows, widths: Sequence[int]) -> list[Rows]:
        offsets = accumulate(widths[:-1], initial=x.offset)
        return [replace(x, width=width, offset=offset) for width, offset in zip(widths, offsets, strict=True)]

    def _embed(self, ids: torch.Tensor, count: Count, table: Weight) -> Rows:
        return self._by_tile(rowwise.gather, count, table.num_inputs, ids, table.data, table.num_inputs)

    def _new(self, count: Count, width: int) -> Rows:
        return Rows(Buffer((self._max_rows, cdiv(width, _ALIGNMENT) * _ALIGNMENT)), count, width)

    def _by_tile(self, kernel: Any, count: Count, width: int, *inputs: Any, **constants: Any) -> Rows:
        y, num_parts = self._new(count, width), cdiv(width, rowwise.COLUMNS.value)
        self.launches.append(Launch(kernel, count, rowwise.ROWS.value, num_parts, (*inputs, y, width), constants))
        return y


def _matmul_tile(matrix: Weight) -> tuple[int, int, int]:
    """Columns, depth and stages. Without split-k, only narrow tiles spread a narrow matrix over the whole GPU."""
    if matrix.data.dtype == torch.float32:
        return 32, 32, 3
    if matrix.num_outputs < 8192:
        return 32, 128, 4
    return (64, 128, 3) if matrix.num_outputs < 32768 else (128, 64, 3)
