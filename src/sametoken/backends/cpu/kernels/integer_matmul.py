"""Matrix products of quantised weights with inputs that `quantize` or `gguf_staging` has rounded.

Order: the dot product of a run, which is a group or in Q6_K half of one, is an exact integer. An output is one chain
over the runs, ascending, of `fma(dot product, weight scale * input scale, sum)`. In a type with minima, each such link
is followed by `fma(negated sum of the group's inputs, minimum, sum)`.

A panel is taken a chunk of groups at a time, while a later chunk is fetched. One tile of rows unpacks the weights in
registers, and may take several panels in turn. For several tiles, a chunk that is not bytes already is first unpacked
to bytes and floats, in the nearest cache.
"""

import functools
from collections.abc import Callable
from typing import Any

from ..simd.compiler import Kernel
from ..simd.integers import (
    DOT_BIAS,
    HAS_SHORT_SUMS,
    add_dots,
    add_wide_dots,
    as_row,
    in_order,
    load_words,
    scaled_sum,
    splat_rows,
    store_words,
    total_dots,
)
from ..simd.pointers import Floats, Ints, prefetch
from ..simd.primitive import inline
from ..simd.target import NUM_STREAMS, TILE_VECTORS
from ..simd.tiles import Tile, add_outer, load_tile, store_tile, tile_caller
from ..simd.vectors import LANES, Vec, bits_of, from_bits
from .gguf_staging import NEGATED_SUM
from .layouts import STEPS, Layout
from .matmul import PANEL, tile_rows
from .quantize import INPUT_OFFSETS, INPUT_SCALE, INPUT_WORDS

_CHUNK_GROUPS, _GROUPS_AHEAD = 8, 16
_TURN_WORDS, _TURNS_AHEAD = 256, 8  # about what a panel reads before the next has its turn
_UNPACKED_WORDS = (2 + STEPS) * PANEL  # a group: its scale, its second scale or its minimum, and its codes
SCRATCH_FLOATS = _CHUNK_GROUPS * _UNPACKED_WORDS

# Each of several tiles keeps both its dot products and its sums in registers. A lone one gains more from its height.
_MAX_LONE_ROWS, _MAX_ROWS = (8, 6) if TILE_VECTORS == 2 else (3, 3)
_with_lone_tile = tile_caller(_MAX_LONE_ROWS)
_with_tile = tile_caller(_MAX_ROWS, min_rows=(_MAX_LONE_ROWS + 1) // 2)


@inline
def _unpacked_codes(block: Ints, half: int, group: int, step: int) -> Vec:
    return load_words(block + ((2 + step) * PANEL + half * LANES))


@inline
def _unpacked_scale(block: Ints, half: int, group: int, run: int) -> Vec:
    return from_bits(load_words(block + (run * PANEL + half * LANES)))


@inline
def _unpacked_minimum(block: Ints, half: int, group: int, run: int) -> Vec:
    return _unpacked_scale(block, half, group, 1)


def _unpacker(kind: Layout) -> Callable[[Ints, int, Ints], None]:
    codes, scale, second = kind.codes, kind.scale, kind.minimum or kind.scale
    block_groups, block_words, has_second = kind.num_groups, kind.num_words, bool(kind.minimum) or kind.num_runs == 2

    @inline
    def unpack(blocks: Ints, num_groups: int, target: Ints) -> None:
        for number in range(num_groups):
            block, group = blocks + number // block_groups * block_words, number % block_groups
            for half in range(2):
                lines = target + (number * _UNPACKED_WORDS + half * LANES)
                store_words(lines, bits_of(scale(block, half, group, 0)))
                if has_second:
                    store_words(lines + PANEL, bits_of(second(block, half, group, 1)))
                for step in range(STEPS):
                    store_words(lines + (2 + step) * PANEL, codes(block, half, group, step))

    return unpack


def _multiplier(kind: Layout, num_fetches: int) -> Callable[..., None]:
    """For each group that it multiplies, it fetches `share` words from `ahead` on, in `num_fetches` pieces."""
    codes, scale, minimum, has_minimum = kind.codes, kind.scale, kind.minimum or kind.scale, bool(kind.minimum)
    block_groups, block_words, num_runs, is_wide = kind.num_groups, kind.num_words, kind.num_runs, not kind.short_steps
    add, has_first_term = add_wide_dots if is_wide else add_dots, bool(kind.offset or DOT_BIAS)
    is_halved = HAS_SHORT_SUMS and 0 < kind.short_steps < STEPS
    chain_steps = STEPS // (2 if is_halved else num_runs)
    tile_fetches = -(-num_fetches * TILE_VECTORS // 2)
    step_fetches = -(-tile_fetches // STEPS)

    @inline
    def link(dots: Tile, step: int, x: Floats, block: Ints, half: int, group: int, ahead: Ints, piece: int) -> Tile:
        for fetch in range(step_fetches):
            if step * step_fetches + fetch < tile_fetches:
                prefetch(ahead + (step * step_fetches + fetch) * piece)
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
    def multiply(
        zeros: Tile,
        staged: Floats,
        x_stride: int,
        blocks: Ints,
        first: int,
        end: int,
        y: Floats,
        stride: int,
        is_first: bool,
        ahead: Ints,
        share: int,
    ) -> None:
        piece = (share + num_fetches - 1) // num_fetches
        for half in range(0, 2, TILE_VECTORS):
            sums = zeros if is_first else load_tile(zeros, y + half * LANES, stride)
            for number in range(first, end):
                block, group = blocks + number // block_groups * block_words, number % block_groups
                x, fetched = staged + number * x_stride, ahead + (number * share + half * tile_fetches * piece)
                operands = (x, block, half, group, fetched, piece)
                for run in range(num_runs):
                    dots = splat_rows(zeros, x + (INPUT_OFFSETS + run), INPUT_WORDS) if has_first_term else zeros
                    dots = chain(dots, run * chain_steps, operands)
                    if is_halved:
                        second = splat_rows(zeros, x + (INPUT_OFFSETS + 1), INPUT_WORDS) if has_first_term else zeros
                        dots = total_dots(dots, chain(second, chain_steps, operands))
                    elif not is_wide:
                        dots = total_dots(dots, zeros)
                    scales = as_row(scale(block, half, group, run), scale(block, 1, group, run))
                    sums = scaled_sum(sums, dots, x + INPUT_SCALE, INPUT_WORDS, scales)
                if has_minimum:
                    minima = as_row(minimum(block, half, group, 0), minimum(block, 1, group, 0))
                    sums = add_outer(sums, x + NEGATED_SUM, INPUT_WORDS, minima)
            store_tile(y + half * LANES, stride, sums)

    return multiply


def _lone_multiplier(kind: Layout) -> Callable[..., None]:
    group_words = kind.num_words // kind.num_groups
    multiply = _multiplier(kind, -(-group_words // LANES))
    turn_groups = max(1, round(_TURN_WORDS / group_words)) if NUM_STREAMS > 1 else _CHUNK_GROUPS

    @inline
    def multiply_panels(
        num_rows: int, x: Floats, x_stride: int, panels: Ints, num_panels: int, num_groups: int, y: Floats, stride: int
    ) -> None:
        """They take turns. Near its end, each fetches the start of the panel that will take its place."""
        distance = min(_TURNS_AHEAD * turn_groups, _GROUPS_AHEAD) // num_panels
        for first in range(0, num_groups, turn_groups):
            ahead = distance + (first + distance >= num_groups) * (num_panels - 1) * num_groups
            for number in range(num_panels):
                panel, end = panels + number * num_groups * group_words, min(first + turn_groups, num_groups)
                operands = (x, x_stride, panel, first, end, y + number * PANEL, stride, first == 0)
                _with_lone_tile(num_rows, multiply, (*operands, panel + ahead * group_words, group_words))

    return multiply_panels


@functools.cache
def matmul_kernel(kind: Layout) -> Kernel:
    group_words, unpack, is_bytes = kind.num_words // kind.num_groups, _unpacker(kind), kind.is_bytes
    unpacked = kind._replace(codes=_unpacked_codes, scale=_unpacked_scale, minimum=kind.minimum and _unpacked_minimum)
    unpacked = unpacked._replace(num_groups=1, num_words=_UNPACKED_WORDS)
    multiply_panels = _lone_multiplier(kind)
    multiply_in_turn = _multiplier(kind, STEPS + 1) if is_bytes else _multiplier(unpacked, STEPS)

    def matmul(
        start: int,
        stop: int,
        part: int,
        scratch: Ints,
        staged: Floats,
        x_stride: int,
        weights: Ints,
        num_groups: int,
        width: int,
        part_width: int,
        y: Floats,
        stride: int,
    ) -> None:
        """A part is `part_width` of the outputs."""
        low, high = part * part_width, min((part + 1) * part_width, width)
        if stop - start <= _MAX_LONE_ROWS:
            for left in range(low, high, NUM_STREAMS * PANEL):
                num_panels = min(NUM_STREAMS, (high - left + PANEL - 1) // PANEL)
                x, out = staged + start * INPUT_WORDS, y + (start * stride + left)
                panels = weights + left // PANEL * num_groups * group_words
                multiply_panels(stop - start, x, x_stride, panels, num_panels, num_groups, out, stride)
            return
        num_tiles = (stop - start + _MAX_ROWS - 1) // _MAX_ROWS
        share = (group_words + num_tiles - 1) // num_tiles
        for column in range(low, high, PANEL):
            for first in range(0, num_groups, _CHUNK_GROUPS):
                chunk = weights + (column // PANEL * num_groups + first) * group_words
                count, x = min(_CHUNK_GROUPS, num_groups - first), staged + first * x_stride
                ahead = chunk + _GROUPS_AHEAD * group_words
                if not is_bytes:
                    unpack(chunk, count, scratch)
                    chunk = scratch
                for tile in range(num_tiles):
                    row, num_rows = tile_rows(start, stop, tile, _MAX_ROWS)
                    operands = (x + row * INPUT_WORDS, x_stride, chunk, 0, count, y + (row * stride + column), stride)
                    _with_tile(num_rows, multiply_in_turn, (*operands, first == 0, ahead + tile * count * share, share))

    matmul.__name__ = f"integer_matmul_{kind.name}"
    return Kernel(matmul)
