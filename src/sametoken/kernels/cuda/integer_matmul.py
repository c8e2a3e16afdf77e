"""Matrix products of quantised weights with inputs that `staging` has rounded.

Order: the CPU's. The dot product of a run is an exact integer. An output is one chain over the runs, ascending, of
`fma(dot product, weight scale * input scale, sum)`. In a type with minima, each such link is followed by
`fma(negated sum of the run's inputs, minimum, sum)`.

A lane group decodes several groups at a time, so that their loads overlap. It may read up to MAX_GROUPS_PAST_END groups
past the last, of weights and of inputs, which enter no chain.
"""

import functools
from typing import Any

import numpy as np

from ..constants import GROUP, LANES
from ..functions import ROUNDER
from ..language.cuda.blocks import (
    copy_four,
    float_registers,
    get_four,
    get_four_words,
    group_index,
    lane_index,
    opaque,
    put,
    sync_block,
    word_registers,
)
from ..language.cuda.dots import dp4a, mma
from ..language.loops import unrolled, unrolled_by
from ..language.pointers import Floats, Ints, as_ints
from ..language.primitive import inline
from ..language.vectors import Vec, bits_of, fma, from_bits, load, splat, store_private
from ..readers import STEPS, Decoder
from .product import SUMS_PADDING, Inputs, Panels, Product, half_panel, product, row_of
from .staging import GROUP_WORDS, RUN_WORDS

MAX_GROUPS_PAST_END = 16
_NUM_GROUPS = 8  # of lanes, in a block
_INT32 = np.dtype(np.int32)


@functools.cache
def integer_products(decoder: Decoder) -> tuple[Product, ...]:
    """For ever more rows."""
    return _few_rows(decoder, 1), _few_rows(decoder, 4), _many_rows(decoder, 1, 1), _many_rows(decoder, 4, 4)


@inline
def _link(total: Vec, dot: Vec, scale: Vec, minimum: Vec, run: Any, has_minima: bool) -> Vec:
    """`dot` has the bits of ROUNDER plus the dot product, and `run` is the run's staged words."""
    total = fma(from_bits(dot) - ROUNDER, scale * run[0], total)
    return fma(run[2], minimum, total) if has_minima else total


def _group_decoder(decoder: Decoder) -> Any:
    _, decode, block_words, block_groups, *_ = decoder

    @inline
    def decode_group(panel: Ints, side: Ints, half: int, number: int, lines: Any) -> None:
        decode(panel + number // block_groups * block_words, side, half, number % block_groups, lines)

    return decode_group


def _few_rows(decoder: Decoder, num_rows: int) -> Product:
    """A chain cannot be split, but its dot products can.

    Each lane group takes those of 8 groups with `dp4a`, and leaves them in shared memory, beside the weights' factors.
    Then a lane group for each row adds the links.
    """
    decode_group, num_lines = _group_decoder(decoder), decoder.num_lines
    num_runs, has_minima, span = decoder.num_runs, decoder.has_minima, 8
    run_steps, round_groups = STEPS // num_runs, _NUM_GROUPS * span
    # A link has each row's dot product, the scale, the minimum, and then each row's staged words.
    words_start = (num_rows + 1 + has_minima) * LANES
    link_floats = words_start + num_rows * RUN_WORDS

    @inline
    def take_dots(links: Floats, inputs: Inputs, panels: Panels, first: int) -> None:
        (panel, half), lines = half_panel(panels, 0), word_registers(num_lines)
        for index in unrolled(range(span)):
            decode_group(panel, panels[1], half, first + index, lines)
            for run in unrolled(range(num_runs)):
                link = links + (index * num_runs + run) * link_floats
                for row in unrolled(range(num_rows)):
                    x = row_of(inputs, row) + (first + index) * GROUP_WORDS
                    dot = bits_of(splat(x[STEPS + run * RUN_WORDS + 1]))
                    for step in unrolled(range(run * run_steps, (run + 1) * run_steps, 4)):
                        a, b, c, d = get_four_words(x + step)
                        dot = dp4a(lines[step + 1], b, dp4a(lines[step], a, dot))
                        dot = dp4a(lines[step + 3], d, dp4a(lines[step + 2], c, dot))
                    store_private(link + row * LANES, dot)
                store_private(link + num_rows * LANES, lines[STEPS + run])
                if has_minima:
                    store_private(link + (num_rows + 1) * LANES, lines[STEPS + num_runs + run])
        index = lane_index()
        if index < span * num_runs:
            words = (first + index // num_runs) * GROUP_WORDS + STEPS + index % num_runs * RUN_WORDS
            for row in unrolled(range(num_rows)):
                copy_four(row_of(inputs, row) + words, links + (index * link_floats + words_start + row * RUN_WORDS))

    @inline
    def multiply_tile(shared: Floats, inputs: Inputs, panels: Panels) -> None:
        group, count, total = opaque(group_index()), (panels[3] + GROUP - 1) // GROUP, splat(0.0)
        for turn in range((count + round_groups - 1) // round_groups):
            first = (turn * _NUM_GROUPS + group) * span
            if first < count:
                take_dots(shared + group * span * num_runs * link_floats, inputs, panels, first)
            sync_block()
            num_links = min(round_groups, count - turn * round_groups) * num_runs if group < inputs[2] else 0
            for index in unrolled_by(8, range(num_links)):
                link = shared + index * link_floats
                run = get_four(link + (words_start + group * RUN_WORDS))
                scale, minimum = load(link + num_rows * LANES), load(link + (num_rows + has_minima) * LANES)
                total = _link(total, bits_of(load(link + group * LANES)), scale, minimum, run, has_minima)
            sync_block()
        if group < num_rows:
            store_private(shared + group * (LANES + SUMS_PADDING), total)

    shared_floats = round_groups * num_runs * link_floats
    return product(f"dp4a_{decoder.name}", _INT32, multiply_tile, (num_rows, LANES), _NUM_GROUPS, shared_floats)


def _many_rows(decoder: Decoder, across: int, down: int) -> Product:
    """A chunk of weights is decoded into shared memory, and tensor cores take each run's dot products.

    Four warps lie in a square. Each has `across` times 16 outputs and `down` times 8 rows.
    """
    decode_group, num_lines = _group_decoder(decoder), decoder.num_lines
    num_runs, has_minima, is_whole = decoder.num_runs, decoder.has_minima, decoder.num_runs == 1
    tile_rows, num_vectors, num_sums, span = 16 * down, 2 * across, 4 * across * down, 4
    chunk = _NUM_GROUPS // num_vectors * span  # groups of inputs. A lane group decodes a span of them for 16 outputs
    # With these paddings, the threads of a warp find their words in different banks.
    line_words, row_words = num_vectors * LANES + 8, chunk * GROUP_WORDS + 4
    weight_words, row_pieces = chunk * num_lines * line_words, chunk * GROUP_WORDS // 4
    sums_stride = num_vectors * LANES + SUMS_PADDING
    assert chunk <= MAX_GROUPS_PAST_END

    @inline
    def fetch(shared: Floats, inputs: Inputs, panels: Panels, turn: int) -> None:
        """The weights as [group][line][output], and then the inputs as [row][group][word]."""
        group, lines = opaque(group_index()), word_registers(num_lines)
        column, own = group % num_vectors * LANES, group // num_vectors
        panel, half = half_panel(panels, column)
        for index in unrolled(range(span)):
            decode_group(panel, panels[1], half, (turn * (chunk // span) + own) * span + index, lines)
            for line in unrolled(range(num_lines)):
                store_private(shared + (((own * span + index) * num_lines + line) * line_words + column), lines[line])
        for first in unrolled(range(0, tile_rows * row_pieces, _NUM_GROUPS * LANES)):
            piece = first + group * LANES + lane_index()
            row, word = piece // row_pieces, piece % row_pieces * 4
            source = row_of(inputs, row) + (turn * chunk * GROUP_WORDS + word)
            copy_four(source, shared + (weight_words + row * row_words + word))

    @inline
    def place() -> tuple[int, int, int, int]:
        """The first row and output of this thread's warp, and its own g and t, as `mma` explains them."""
        warp, thread = divmod(opaque(group_index() * LANES + lane_index()), 2 * LANES)
        return warp // 2 * 8 * down, warp % 2 * across * LANES, thread // 4, thread % 4

    @inline
    def add_run(sums: Any, lines: Ints, rows: Floats, run: int, g: int, t: int) -> None:
        """`lines` and `rows` are a group's, from this warp's first output and row."""
        for tile in unrolled(range(down)):
            words = as_ints(rows) + ((8 * tile + g) * row_words + 4 * run + t)
            staged = rows + ((8 * tile + 2 * t) * row_words + STEPS + run * RUN_WORDS)
            upper, lower = get_four(staged), get_four(staged + row_words)
            firsts = (bits_of(upper[1]), bits_of(lower[1]), bits_of(upper[1]), bits_of(lower[1]))
            for vector in unrolled(range(across)):
                own = lines + (vector * LANES + g)
                codes = own + (4 * run + t) * line_words
                a, b = splat(codes[0]), splat(codes[8])
                if is_whole:
                    c, d = splat(codes[4 * line_words]), splat(codes[4 * line_words + 8])
                    dots = mma((a, b, c, d), (splat(words[0]), splat(words[4])), firsts)
                else:
                    dots = mma((a, b), (splat(words[0]),), firsts)
                for index in unrolled(range(4)):
                    factors, cell = (
                        own + ((STEPS + run) * line_words + index // 2 * 8),
                        (tile * across + vector) * 4 + index,
                    )
                    scale, minimum = splat(factors[0]), splat(factors[has_minima * num_runs * line_words])
                    row = lower if index % 2 else upper
                    sums[cell] = _link(sums[cell], dots[index], from_bits(scale), from_bits(minimum), row, has_minima)

    @inline
    def multiply_tile(shared: Floats, inputs: Inputs, panels: Panels) -> None:
        count, sums = (panels[3] + GROUP - 1) // GROUP, float_registers(num_sums)
        for turn in range((count + chunk - 1) // chunk):
            fetch(shared, inputs, panels, turn)
            sync_block()
            top, left, g, t = place()
            for group in range(min(chunk, count - turn * chunk) if top < inputs[2] else 0):
                lines = as_ints(shared) + (group * num_lines * line_words + left)
                for run in unrolled(range(num_runs)):
                    add_run(sums, lines, shared + (weight_words + top * row_words + group * GROUP_WORDS), run, g, t)
            sync_block()
        top, left, g, t = place()
        target = shared + ((top + 2 * t) * sums_stride + left + g)
        for cell in unrolled(range(num_sums)):
            row, column = cell // 4 // across * 8 + cell % 2, cell // 4 % across * LANES + cell % 4 // 2 * 8
            put(target + (row * sums_stride + column), sums[cell])

    tile, shared_floats = (tile_rows, num_vectors * LANES), weight_words + tile_rows * row_words
    return product(f"mma_{decoder.name}", _INT32, multiply_tile, tile, _NUM_GROUPS, shared_floats)
