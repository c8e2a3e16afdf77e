"""Matrix products with weights that are widened to float32.

Order: the CPU's. An output is a chain of fused multiply-adds over each block of SUM_BLOCK inputs, ascending from zero,
and the blocks' sums are added in ascending order. An odd number of inputs is padded with a zero. Tensor cores round
otherwise, so they cannot be used.

Rows of inputs must be aligned to four floats.
"""

import functools
from typing import Any

from ..constants import GROUP, LANES, SUM_BLOCK
from ..language.cuda.blocks import (
    copy_four,
    float_registers,
    get_four,
    group_index,
    lane_index,
    opaque,
    put,
    sync_block,
)
from ..language.loops import unrolled
from ..language.pointers import Floats
from ..language.primitive import inline
from ..language.sharing import sync_lanes
from ..language.vectors import fma, load, splat, store_private
from ..readers import PairReader
from ..reductions import load_or
from .product import SUMS_PADDING, Inputs, Panels, Product, half_panel, product, row_of

_NUM_GROUPS = 16
_TILE_ROWS, _TILE_COLUMNS, _TILE_GROUPS, _OWN_ROWS, _CHUNK = 64, 64, 8, 8, LANES


@functools.cache
def float_products(reader: PairReader) -> tuple[Product, ...]:
    """For ever more rows."""
    return _few_rows(reader, 1, 1, 2 * GROUP), _few_rows(reader, 8, 2, GROUP // 2), _many_rows(reader)


def _few_rows(reader: PairReader, num_rows: int, num_halves: int, chunk: int) -> Product:
    """Each lane group takes another block of inputs, and reads a `chunk` of its weights at a time into registers.

    So even a narrow matrix has enough loads under way to use the memory's bandwidth.
    """
    read, num_sums, num_weights = reader.read, num_rows * num_halves, chunk * num_halves
    own_floats = max(num_rows * chunk, num_sums * LANES)  # of shared memory: a chunk of inputs, and then the sums
    assert num_sums <= _NUM_GROUPS

    @inline
    def multiply_block(own: Floats, inputs: Inputs, panels: Panels, first: int) -> None:
        side, depth = panels[1], panels[3]
        end, sums, weights = min(first + SUM_BLOCK, depth), float_registers(num_sums), float_registers(num_weights)
        for number in range(first // chunk, end // chunk):
            for vector in unrolled(range(num_halves)):
                panel, half = half_panel(panels, vector * LANES)
                for k in unrolled(range(0, chunk, 2)):
                    at = vector * chunk + k
                    weights[at], weights[at + 1] = read(panel, side, half, number * chunk + k)
            for turn in unrolled(range(0, num_rows * chunk, 4 * LANES)):
                at = turn + 4 * lane_index()
                copy_four(row_of(inputs, at // chunk) + (number * chunk + at % chunk), own + at)
            sync_lanes()
            for k in unrolled(range(0, chunk, 4)):
                for row in unrolled(range(num_rows)):
                    a, b, c, d = get_four(own + (row * chunk + k))
                    for vector in unrolled(range(num_halves)):
                        at, cell = vector * chunk + k, row * num_halves + vector
                        total = fma(b, weights[at + 1], fma(a, weights[at], sums[cell]))
                        sums[cell] = fma(d, weights[at + 3], fma(c, weights[at + 2], total))
            sync_lanes()
        for k in range(end - end % chunk, end, 2):
            for vector in unrolled(range(num_halves)):
                panel, half = half_panel(panels, vector * LANES)
                even, odd = read(panel, side, half, k)
                for row in unrolled(range(num_rows)):
                    x, cell = row_of(inputs, opaque(row)), row * num_halves + vector
                    following = splat(x[k + 1]) if k + 1 < depth else splat(0.0)
                    sums[cell] = fma(following, odd, fma(x[k], even, sums[cell]))
        for cell in unrolled(range(num_sums)):
            store_private(own + cell * LANES, sums[cell])

    @inline
    def multiply_tile(shared: Floats, inputs: Inputs, panels: Panels) -> None:
        group, num_blocks = opaque(group_index()), (panels[3] + SUM_BLOCK - 1) // SUM_BLOCK
        total = splat(-0.0)  # which changes no bit of what is added to it
        for first in range(0, num_blocks, _NUM_GROUPS):
            if first + group < num_blocks:
                multiply_block(shared + group * own_floats, inputs, panels, (first + group) * SUM_BLOCK)
            sync_block()
            for block in range(min(_NUM_GROUPS, num_blocks - first) if group < num_sums else 0):
                total += load(shared + (block * own_floats + group * LANES))
            sync_block()
        if group < num_sums:
            row, column = group // num_halves, group % num_halves * LANES
            store_private(shared + (row * (num_halves * LANES + SUMS_PADDING) + column), total)

    tile, shared_floats = (num_rows, num_halves * LANES), _NUM_GROUPS * own_floats
    return product(f"matmul_{reader.name}", reader.dtype, multiply_tile, tile, _NUM_GROUPS, shared_floats)


def _many_rows(reader: PairReader) -> Product:
    """A chunk of weights is widened into shared memory, and each thread has the chains of 8 rows and 4 outputs.

    Shared memory holds the finished blocks' sums, then the weights as [input][output], and the inputs as [row][input].
    """
    read, num_sums, num_vectors = reader.read, 4 * _OWN_ROWS, _TILE_COLUMNS // LANES
    own_inputs, sums_stride = _CHUNK * num_vectors // _TILE_GROUPS, _TILE_COLUMNS + SUMS_PADDING
    weights_start = _TILE_ROWS * sums_stride
    inputs_start = weights_start + _CHUNK * _TILE_COLUMNS

    @inline
    def fetch(shared: Floats, inputs: Inputs, panels: Panels, first: int) -> None:
        """A link past the last input is fma(0, -0, sum), which is the sum whatever its sign."""
        group, side, depth = opaque(group_index()), panels[1], panels[3]
        column, own = group % num_vectors * LANES, group // num_vectors * own_inputs
        (panel, half), target = half_panel(panels, column), shared + (weights_start + own * _TILE_COLUMNS + column)
        for k in unrolled(range(0, own_inputs, 2)):
            even, odd = read(panel, side, half, min(first + own + k, (depth - 1) & -2))
            if first + own + k >= depth:
                even = odd = splat(-0.0)
            store_private(target + k * _TILE_COLUMNS, even)
            store_private(target + (k + 1) * _TILE_COLUMNS, odd)
        for row in unrolled(range(0, _TILE_ROWS, _TILE_GROUPS)):
            values = load_or(row_of(inputs, row + group), first, depth, 0.0)
            store_private(shared + (inputs_start + (row + group) * _CHUNK), values)

    @inline
    def add_links(sums: Any, weights: Floats, rows: Floats) -> None:
        for k in range(0, _CHUNK, 4):
            own = weights + k * _TILE_COLUMNS
            w0, w1 = get_four(own), get_four(own + _TILE_COLUMNS)
            w2, w3 = get_four(own + 2 * _TILE_COLUMNS), get_four(own + 3 * _TILE_COLUMNS)
            for row in unrolled(range(_OWN_ROWS)):
                a, b, c, d = get_four(rows + (row * _CHUNK + k))
                for column in unrolled(range(4)):
                    total = fma(b, w1[column], fma(a, w0[column], sums[4 * row + column]))
                    sums[4 * row + column] = fma(d, w3[column], fma(c, w2[column], total))

    @inline
    def multiply_tile(shared: Floats, inputs: Inputs, panels: Panels) -> None:
        depth, top, left = panels[3], group_index() * _OWN_ROWS, lane_index() * 4
        for block in range(0, depth, SUM_BLOCK):
            sums = float_registers(num_sums)
            for number in range(block // _CHUNK, (min(block + SUM_BLOCK, depth) + _CHUNK - 1) // _CHUNK):
                fetch(shared, inputs, panels, number * _CHUNK)
                sync_block()
                if top < inputs[2]:
                    add_links(sums, shared + (weights_start + left), shared + (inputs_start + opaque(top * _CHUNK)))
                sync_block()
            totals = shared + opaque(top * sums_stride + left)
            for cell in unrolled(range(num_sums)):
                total = totals + (cell // 4 * sums_stride + cell % 4)
                put(total, sums[cell] + total[0] if block else sums[cell])

    tile, shared_floats = (_TILE_ROWS, _TILE_COLUMNS), inputs_start + _TILE_ROWS * _CHUNK
    return product(f"matmul_{reader.name}", reader.dtype, multiply_tile, tile, _TILE_GROUPS, shared_floats)
