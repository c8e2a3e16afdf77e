"""Matrix products of quantised weights with inputs that `staging` has rounded.

Order: the dot product of a run, which is a group or in some types half of one, is an exact integer. An output is one
chain over the runs, ascending, of `fma(dot product, weight scale * input scale, sum)`. In a type with minima, each such
link is followed by `fma(negated sum of the run's inputs, minimum, sum)`.

A tile unpacks the weights in registers. For several tiles, a chunk that is not bytes already may first be unpacked to
bytes and floats.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..constants import GROUP, PANEL
from ..language.compiler import Kernel
from ..language.cpu.integers import (
    HAS_SHORT_SUMS,
    add_dots,
    add_wide_dots,
    as_row,
    in_order,
    scaled_sum,
    splat_rows,
    total_dots,
)
from ..language.cpu.target import TILE_VECTORS
from ..language.cpu.tiles import Tile, add_outer, count_columns, count_rows, load_tile, store_tile
from ..language.pointers import Floats, Ints, plus_bytes, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, from_bits, load_words
from ..layouts import Layout, decoder_of
from ..readers import STEPS
from .mma_matmul import mma_methods
from .staging import INPUT_OFFSETS, INPUT_SCALE, INPUT_WORDS, dot_bias, negated_sums_of, staging_arguments
from .walk import Fetch, Method, Staged, method

STAGED_BYTES = Staged(GROUP, INPUT_WORDS)

# A taller tile has registers only for its dot products, and keeps its sums in memory.
_TILE_HEIGHTS, _MAX_ROWS_WITH_SUMS = ((6, 4, 8), 6) if TILE_VECTORS == 2 else ((4, 3, 6, 2), 3)


@inline
def _is_tall(tile: Tile) -> bool:
    return count_rows(tile) > _MAX_ROWS_WITH_SUMS


def _has_first_term(kind: Layout) -> bool:
    """Whether the codes' offset differs from what the instruction takes off them."""
    return staging_arguments(kind)[0] != 0


@functools.cache
def unpacked_layout(num_runs: int, has_minimum: bool, has_first_term: bool, short_steps: int) -> Layout:
    """A group is its codes, a line for each step, and then its factors as floats. Many types share one such layout.

    Its product only asks whether the offset is the instruction's own bias. The staged inputs carry the difference.
    """

    @inline
    def codes(block: Ints, half: int, group: int, step: int) -> Vec:
        return load_words(block + (step * PANEL + half * LANES))

    @inline
    def scale(block: Ints, half: int, group: int, run: int) -> Vec:
        return from_bits(codes(block, half, group, STEPS + run))

    @inline
    def minimum(block: Ints, half: int, group: int, run: int) -> Vec:
        return scale(block, half, group, num_runs + run)

    name = f"{num_runs}_{has_minimum:d}_{has_first_term:d}_{short_steps}"
    offset, minima = dot_bias(short_steps) + has_first_term, minimum if has_minimum else None
    layout = Layout(name, codes, scale, 0, offset, minima, num_runs, short_steps=short_steps)
    return layout._replace(num_words=(STEPS + layout.num_factors) * PANEL)


def _unpacker(kind: Layout) -> Kernel:
    decode, num_lines = decoder_of(kind).decode, decoder_of(kind).num_lines
    block_groups, block_words = kind.num_groups, kind.num_words

    def unpack(start: int, stop: int, part: int, target: Ints, panel: Ints) -> None:
        for number in range(start // GROUP, stop // GROUP):
            block, group = panel + number // block_groups * block_words, number % block_groups
            for half in range(2):
                decode(block, panel, half, group, target + half * LANES)
            target = target + num_lines * PANEL

    unpack.__name__ = f"unpack_{kind.name}"
    return Kernel(unpack)


def _multiplier(kind: Layout, num_fetches: int) -> Callable[..., None]:
    """For each group that it multiplies, it fetches its share in `num_fetches` pieces."""
    codes, scale, minimum, has_minimum = kind.codes, kind.scale, kind.minimum or kind.scale, bool(kind.minimum)
    block_groups, block_words, num_runs, is_wide = kind.num_groups, kind.num_words, kind.num_runs, not kind.short_steps
    add, has_first_term = add_wide_dots if is_wide else add_dots, _has_first_term(kind)
    is_halved = HAS_SHORT_SUMS and 0 < kind.short_steps < STEPS
    chain_steps, step_fetches = STEPS // (2 if is_halved else num_runs), -(-num_fetches // STEPS)
    has_two_runs, negated_sums = num_runs == 2, negated_sums_of(kind)

    @inline
    def link(dots: Tile, step: int, x: Floats, block: Ints, half: int, group: int, ahead: Ints, piece: int) -> Tile:
        tile_fetches = -(-num_fetches * count_columns(dots) // PANEL)
        first, end = step * tile_fetches // STEPS, (step + 1) * tile_fetches // STEPS
        for later in range(step_fetches):  # a constant, so that it is unrolled
            if first + later < end:
                prefetch(plus_bytes(ahead, (first + later) * piece))
        row = as_row(codes(block, half, group, step), codes(block, 1, group, step))
        return in_order(add(dots, x + step, INPUT_WORDS, row))

    @inline
    def four_links(dots: Tile, first: int, operands: Any) -> Tile:
        """Written out, because with a tall tile the compiler would keep a loop, and shift by a variable."""
        dots = link(link(dots, first, *operands), first + 1, *operands)
        return link(link(dots, first + 2, *operands), first + 3, *operands)

    @inline
    def chain(dots: Tile, first: int, operands: Any) -> Tile:
        dots = four_links(dots, first, operands)
        return four_links(dots, first + 4, operands) if chain_steps == STEPS else dots

    @inline
    def first_terms(zeros: Tile, x: Floats, index: int) -> Tile:
        return splat_rows(zeros, x + (INPUT_OFFSETS + index), INPUT_WORDS) if has_first_term else zeros

    @inline
    def add_run(sums: Tile, zeros: Tile, run: int, operands: Any, y: Floats, stride: int) -> Tile:
        x, block, half, group = operands[0], operands[1], operands[2], operands[3]
        dots = chain(first_terms(zeros, x, run), run * chain_steps, operands)
        if is_halved:
            dots = total_dots(dots, chain(first_terms(zeros, x, 1), chain_steps, operands))
        elif not is_wide:
            dots = total_dots(dots, zeros)
        scales = as_row(scale(block, half, group, run), scale(block, 1, group, run))
        sums = load_tile(zeros, y, stride) if _is_tall(zeros) else sums
        sums = scaled_sum(sums, dots, x + INPUT_SCALE, INPUT_WORDS, scales)
        if has_minimum:
            minima = as_row(minimum(block, half, group, run), minimum(block, 1, group, run))
            sums = add_outer(sums, x + (negated_sums + run), INPUT_WORDS, minima)
        if _is_tall(zeros):
            store_tile(y, stride, sums)
        return sums

    @inline
    def multiply(
        zeros: Tile, x: Floats, x_stride: int, panel: Any, first: int, end: int, y: Floats, stride: int, fetch: Fetch
    ) -> None:
        ahead, share = fetch[0], -(-fetch[1] * count_columns(zeros) // PANEL)
        piece = -(-share // -(-num_fetches * count_columns(zeros) // PANEL))
        for half in range(0, 2, count_columns(zeros) // LANES):
            inputs, out = x, y + half * LANES
            sums = load_tile(zeros, out, stride) if first and not _is_tall(zeros) else zeros
            if _is_tall(zeros) and not first:
                store_tile(out, stride, zeros)
            for number in range(first // GROUP, end // GROUP):
                block, group = panel[0] + number // block_groups * block_words, number % block_groups
                operands = (inputs, block, half, group, ahead, piece)
                sums = add_run(sums, zeros, 0, operands, out, stride)
                if has_two_runs:  # not in a loop, so that the steps are constants
                    sums = add_run(sums, zeros, 1, operands, out, stride)
                inputs, ahead = inputs + x_stride, plus_bytes(ahead, share)
            if not _is_tall(zeros):
                store_tile(out, stride, sums)

    return multiply


def _method(name: str, kind: Layout, num_fetches: int) -> Method:
    group_bytes = 4 * kind.num_words // kind.num_groups
    return method(name, np.int32, _multiplier(kind, num_fetches), _TILE_HEIGHTS, 1, STAGED_BYTES, group_bytes)


@functools.cache
def _unpacked_method(unpacked: Layout) -> Method:
    return _method(f"unpacked_matmul_{unpacked.name}", unpacked, STEPS)


def after_unpacking(kind: Layout, unpacker: Kernel) -> Method:
    """The product with chunks that `unpacker` has written, as `unpacked_layout` describes them."""
    short_steps = kind.short_steps if HAS_SHORT_SUMS else STEPS
    unpacked = unpacked_layout(kind.num_runs, bool(kind.minimum), _has_first_term(kind), short_steps)
    return _unpacked_method(unpacked)._replace(unpacker=unpacker)


@functools.cache
def integer_methods(kind: Layout) -> tuple[Method, ...]:
    direct = _method(f"integer_matmul_{kind.name}", kind, -(-kind.num_words // (kind.num_groups * LANES)))
    unpacking = () if kind.is_bytes else (after_unpacking(kind, _unpacker(kind)),)
    return direct, *unpacking, *mma_methods(kind)
