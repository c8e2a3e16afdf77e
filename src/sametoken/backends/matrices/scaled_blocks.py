"""The weights of quantised safetensors. They are rearranged for the kernels, and never rounded again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL
from ...kernels.cpu import gguf_packing, integer_matmul, matmul, staging
from ...kernels.cpu.widening_matmul import transpose_codes, widening_method
from ...kernels.float_readers import PLACES, WIDENINGS
from ...kernels.gguf_layouts import Packing
from ...kernels.grouped_layouts import LAYOUTS
from ...kernels.language.vectors import LANES
from ...kernels.layouts import decoder_of
from ...utils.scaled_blocks import dtype_of, fields_of, groups_of, scaled_type_of
from ...utils.weight_types import SCALED_TYPES, BlockType, ScaledType
from ..cpu.memory import Arena
from ..cpu.program import Program
from ..cpu.thread_pool import ThreadPool
from ..steps import Count, Step
from .gguf_blocks import pack_blocks
from .matrix import SAMPLE_PANELS, Matrix, Multiplier, Reading, Staging
from .panels import whole_panels


@dataclass(eq=False)
class GroupedMatrix(Matrix):
    """Integers for the integer product. `data` is [panel, block, word], as `kernels.grouped_layouts` describes."""

    is_exact = True
    data: NDArray[np.int32]
    num_inputs: int
    kind: ScaledType

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        kind = scaled_type_of(parts[0])
        data = pack_blocks(parts, _packing_of(kind), pool, arena)
        if kind.form == "symmetric":
            _transpose_scales(data, 2, LANES)
        return cls(data, parts[0].shape[1] * kind.num_weights, kind)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        data = self.data[panels].copy()
        if self.kind.form == "symmetric":
            _transpose_scales(data, LANES, 2)
        return gguf_packing.unpack_gguf(data, self.kind, _packing_of(self.kind))

    def reading(self) -> Reading:
        return Reading(decoder_of(LAYOUTS[self.kind]))

    def staging(self) -> Staging:
        options = staging.staging_arguments(LAYOUTS[self.kind])
        return Staging(staging.stage_gguf, options, integer_matmul.STAGED_BYTES)

    def multiplier(self) -> Multiplier:
        layout = LAYOUTS[self.kind]
        return Multiplier(layout.name, integer_matmul.integer_methods(layout), self.num_inputs, is_integer=True)


@dataclass(eq=False)
class WidenedMatrix(Matrix):
    """FP8, or indexed integers. `data` is [panel, block, word], and `kernels.float_readers` describes `side`."""

    is_exact = True
    data: NDArray[np.int32]
    side: NDArray[np.int32]
    num_inputs: int
    kind: ScaledType

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: Matrix | None
    ) -> Self:
        kind, groups, heights, steps = scaled_type_of(parts[0]), groups_of(parts[0]), list(map(len, parts)), []
        shape = (-(-sum(heights) // PANEL), parts[0].shape[1], kind.num_bytes * PANEL // 4)
        data = arena.take(shape, np.int32, heights)
        for panels, blocks in whole_panels(parts):
            for packed, stored in _widened_views(data[panels], blocks)[:-1]:
                packed[:] = stored
            arguments = (blocks, data[panels], blocks.shape[1], kind.num_bytes, _factor_bytes(kind))
            steps.append(Step(transpose_codes, arguments, Count(len(blocks) // PANEL)))
        pool.run(Program(steps))
        return cls(data, _places(kind, groups), len(groups), kind)

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        data, groups = self.data[panels], self.side[:, 1:].ravel() // (self.kind.num_bytes * PANEL)
        blocks = np.empty((len(data) * PANEL, data.shape[1]), dtype_of(self.kind, groups))
        for packed, stored in _widened_views(data, blocks):
            stored[:] = packed
        return blocks

    def reading(self) -> Reading:
        return Reading(WIDENINGS[self.kind.form, self.kind.bits].reader, self.side)

    def staging(self) -> Staging:
        return Staging(matmul.stage)

    def multiplier(self) -> Multiplier:
        widening = WIDENINGS[self.kind.form, self.kind.bits]
        return Multiplier(widening.reader.name, (widening_method(widening),), self.num_inputs, side=self.side)

    def sample(self, num_inputs: int, pool: ThreadPool) -> Matrix:
        groups = np.arange(num_inputs, dtype=np.int32) // self.kind.num_weights
        if self.kind.form == "indexed":
            groups = np.random.default_rng(0).permutation(groups)
        data = np.resize(self.data[:SAMPLE_PANELS], (SAMPLE_PANELS, groups.max() + 1, self.data.shape[2]))
        return replace(self, data=data, side=_places(self.kind, groups), num_inputs=num_inputs)


MATRIX_CLASSES: dict[BlockType, type[Matrix]] = {
    kind: GroupedMatrix if kind in LAYOUTS else WidenedMatrix for kind in SCALED_TYPES.values()
}


def _packing_of(kind: ScaledType) -> Packing:
    """A symmetric block has one factor of 16 bits before its words."""
    num_factors = int(kind.form == "symmetric")
    return Packing(0, num_factors, 2 * num_factors, kind.num_bytes // 4, 0, -1)


def _transpose_scales(data: NDArray[np.int32], *shape: int) -> None:
    """The packer writes a panel's scales in order, and the kernel wants one of each half of the panel in a word."""
    scales = data[..., :LANES].view(np.uint16)
    scales[:] = scales.reshape(*data.shape[:2], *shape).mT.reshape(scales.shape)


def _widened_views(data: NDArray[np.int32], blocks: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """For each field, a view of the packed one and one of the stored one, in the same shape. The codes are last."""
    fields, views = fields_of(blocks).reshape(-1, PANEL, blocks.shape[1]).swapaxes(1, 2), []
    for name, (dtype, start, *_) in (fields.dtype.fields or {}).items():
        stored = fields[name].mT if dtype.shape else fields[name]
        packed = data.view(np.uint8)[..., start * PANEL : (start + dtype.itemsize) * PANEL]
        views.append((packed.view(stored.dtype).reshape(stored.shape), stored))
    return views


def _factor_bytes(kind: ScaledType) -> int:
    return kind.num_bytes - kind.num_weights * kind.bits // 8


def _places(kind: ScaledType, groups: NDArray[np.int32]) -> NDArray[np.int32]:
    """The side of a matrix whose inputs have these groups."""
    places = np.empty((len(groups) // 2, PLACES), np.int32)
    blocks, within = np.divmod(np.arange(0, len(groups), 2), kind.num_weights)
    places[:, 0] = (blocks * kind.num_bytes + _factor_bytes(kind) + within * kind.bits // 8) * PANEL
    places[:, 1:] = groups.reshape(-1, 2) * kind.num_bytes * PANEL
    return places
