"""The frame of every matrix product on a GPU: which tile a block takes, and what becomes of its sums.

A schedule leaves a tile's sums in shared memory. They then get their bias, activation, gate and residual, each rounded
as in its own kernel. The same kernel serves a plain product, a product for each head, and a layer's experts.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np

from ..activations import apply_activation
from ..constants import LANES, NO_ACTIVATION, PANEL
from ..language.compiler import BlockKernel
from ..language.cuda.blocks import group_index, lane_index, opaque, put, sync_block
from ..language.pointers import Floats, Ints, Longs, PointerType, plus_bytes
from ..language.primitive import inline
from ..language.sharing import quotient
from ..language.vectors import splat

NOT_HELD = -1
"""In a table of experts, the side of one whose weights have another type, and so another launch."""

SUMS_PADDING = 4  # after each row of a tile's sums, which spreads a column over the banks

Inputs: TypeAlias = Any
"""A tile's first row, the stride between rows, and its number of rows."""

Panels: TypeAlias = Any
"""The weights, their side, the bytes of a panel, the number of inputs, the tile's first output and the last panel."""


class Product(NamedTuple):
    """A kernel, whose task is a tile of so many rows and outputs."""

    kernel: BlockKernel
    num_rows: int
    num_columns: int
    shared_floats: int


@inline
def half_panel(panels: Panels, column: int) -> tuple[Any, int]:
    """The panel and the half that hold a column of the tile. Past the matrix, the last panel is read again."""
    weights, _, panel_bytes, _, first_output, last_panel = panels
    output = first_output + column
    return plus_bytes(weights, min(output // PANEL, last_panel) * panel_bytes), output % PANEL // LANES


@inline
def row_of(inputs: Inputs, row: int) -> Floats:
    """Past the tile's rows, the last is read again."""
    x, stride, num_rows = inputs
    return x + min(row, num_rows - 1) * stride


def product(
    name: str,
    dtype: np.dtype[Any],
    multiply_tile: Callable[[Floats, Inputs, Panels], None],
    tile: tuple[int, int],
    num_groups: int,
    shared_floats: int,
) -> Product:
    """`multiply_tile(shared, inputs, panels)` ends by writing its sums to the start of `shared`."""
    tile_rows, tile_columns = tile
    sums_stride = tile_columns + SUMS_PADDING

    @inline
    def place(start: int, part: int, turn: int, width: int, is_gated: int) -> tuple[int, int, int, int]:
        """A turn's first row, its half of a gated product, its head and its first output."""
        part, turn, parts_per_head = opaque(part), opaque(turn), (opaque(width) + tile_columns - 1) // tile_columns
        head = quotient(part, parts_per_head)
        return (
            start + (turn >> is_gated) * tile_rows,
            turn & is_gated,
            head,
            (part - head * parts_per_head) * tile_columns,
        )

    def multiply(
        start: int,
        stop: int,
        part: int,
        shared: Floats,
        x: Floats,
        x_stride: int,
        x_head_floats: int,
        weights: Any,
        side: Ints,
        panel_bytes: int,
        num_panels: int,
        depth: int,
        width: int,
        is_routed: int,
        blocks: Ints,
        experts: Longs,
        is_gated: int,
        bias: Floats,
        has_bias: int,
        activation: int,
        residual: Floats,
        residual_stride: int,
        has_residual: int,
        y: Floats,
        y_stride: int,
        y_head_floats: int,
    ) -> None:
        """A part is some outputs of one head. A head or an expert has `num_panels`, of which it takes `width` outputs.

        Items are rows, or if it `is_routed`, the `blocks` of sorted pairs. `experts` then has each one's offsets from
        `weights` and `side`. If it `is_gated`, a second `width` of outputs multiplies the first.
        """
        if is_routed:
            block = blocks + 3 * start
            start, stop, expert = block[1], block[2], block[0]
            if experts[2 * expert + 1] == NOT_HELD:
                return
        else:
            expert = 0
        # Each phase works out its place afresh, so that few registers are held through the product.
        for turn in range((stop - start + tile_rows - 1) // tile_rows << is_gated):
            top, half, head, first = place(start, part, turn, width, is_gated)
            inputs = (x + (top * x_stride + head * x_head_floats), x_stride, min(tile_rows, stop - top))
            offsets = (head * num_panels * panel_bytes, 0)
            if is_routed:
                offsets = (experts[2 * opaque(expert)], experts[2 * opaque(expert) + 1])
            matrix = (plus_bytes(weights, offsets[0]), side + offsets[1], panel_bytes, opaque(depth))
            multiply_tile(shared, inputs, (*matrix, first + half * width, num_panels - 1))
            sync_block()

            top, half, head, first = place(start, part, turn, width, is_gated)
            thread = opaque(group_index() * LANES + lane_index())
            for index in range(thread, min(tile_rows, stop - top) * tile_columns, num_groups * LANES):
                row, k = index // tile_columns, first + index % tile_columns
                if k < width:
                    target = y + ((top + row) * y_stride + head * y_head_floats + k)
                    result = splat(shared[row * sums_stride + index % tile_columns])
                    if has_bias:
                        result = result + bias[half * width + k]
                    if half:
                        result = target[0] * result
                    elif activation != NO_ACTIVATION:
                        result = apply_activation(activation, result)
                    if has_residual and half == is_gated:
                        result = residual[(top + row) * residual_stride + k] + result
                    put(target, result)
            sync_block()

    multiply.__name__ = f"{name}_{tile_rows}x{tile_columns}"
    multiply.__annotations__["weights"] = Annotated[Any, PointerType(dtype)]
    return Product(BlockKernel(multiply, num_groups), *tile, max(shared_floats, tile_rows * sums_stride))
