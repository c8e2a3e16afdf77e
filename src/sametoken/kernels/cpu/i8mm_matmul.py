"""Multiplies an unpacked chunk with Arm's i8mm, two rows by a whole panel at a time.

A panel is four *quarters* of 8 outputs. Their sums stay in paired vectors, as the instruction gives them, and the
unpacking puts the codes and the factors in that order too. So the inner loop shuffles only the inputs.
"""

from typing import Any

from ..constants import PANEL
from ..language.cpu.i8mm import add_paired_dots, load_paired_inputs, pair_rows, pair_steps, unpair_rows
from ..language.pointers import Floats, Ints, as_floats
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, fma, load, load_words, splat, store, to_floats
from ..layouts import MAX_FACTORS, Layout
from ..readers import STEPS
from .mma_chunks import FACTORS, ChunkProduct, fetch_words, unpacker
from .staging import INPUT_SCALE, INPUT_WORDS, negated_sums_of

NAME, CHUNK_GROUPS = "i8mm", 16

_FACTOR_WORDS = 2 * PANEL  # a factor lies once for each of the two rows
SCRATCH_FLOATS = CHUNK_GROUPS * (FACTORS + MAX_FACTORS * _FACTOR_WORDS)


@inline
def _store_factors(target: Floats, factors: Vec) -> None:
    left, right = pair_rows(factors, factors)
    store(target, left)
    store(target + LANES, right)


@inline
def _paired_column(upper: Floats, lower: Floats, index: int) -> Vec:
    return pair_rows(splat(upper[index]), splat(lower[index]))[0]


@inline
def _store_rows(upper: Floats, lower: Floats, left: Vec, right: Vec) -> None:
    rows = unpair_rows(left, right)
    store(upper, rows[0])
    store(lower, rows[1])


@inline
def _begin(scratch: Ints, num_rows: int) -> None:
    """The instruction has no state to set up or to release."""


@inline
def _end() -> None:
    pass


def chunk_product(kind: Layout) -> ChunkProduct:
    group_runs, has_minimum, group_words = kind.num_runs, bool(kind.minimum), kind.num_words // kind.num_groups
    run_pairs = STEPS // 2 // group_runs  # of steps
    unpacked_words, first_sum = FACTORS + kind.num_factors * _FACTOR_WORDS, negated_sums_of(kind)

    @inline
    def add_links(sums: Vec, quarter: int, operands: Any) -> Vec:
        """For a half's first quarter, a pair of steps lies in the even step's place. For its second, in the odd's."""
        inputs, input_scales, first_sums, last_sums, unpacked = operands
        lines = unpacked + (quarter % 2 * PANEL + quarter // 2 * LANES)
        factors = as_floats(unpacked) + (FACTORS + quarter * LANES)
        for run in range(group_runs):
            dots = splat(0)
            for index in range(run_pairs):
                pair = run * run_pairs + index
                dots = add_paired_dots(dots, inputs, pair, load_words(lines + pair * 2 * PANEL))
            sums = fma(to_floats(dots), load(factors + run * _FACTOR_WORDS) * input_scales, sums)
            if has_minimum:
                sums = fma(last_sums if run else first_sums, load(factors + (group_runs + run) * _FACTOR_WORDS), sums)
        return sums

    @inline
    def multiply(
        num_rows: int,
        x: Floats,
        x_stride: int,
        scratch: Ints,
        num_groups: int,
        y: Floats,
        stride: int,
        is_first: bool,
        ahead: Ints,
    ) -> None:
        num_tiles = (num_rows + 1) // 2
        share = (group_words + num_tiles - 1) // num_tiles
        for row in range(0, num_rows, 2):
            partner = min(row + 1, num_rows - 1)  # an odd last row is paired with itself
            upper_y, lower_y = y + row * stride, y + partner * stride
            a = b = c = d = splat(0.0)
            if not is_first:
                a, b = pair_rows(load(upper_y), load(lower_y))
                c, d = pair_rows(load(upper_y + LANES), load(lower_y + LANES))
            for group in range(num_groups):
                ahead = fetch_words(ahead, share)
                upper = x + (group * x_stride + row * INPUT_WORDS)
                lower = upper + (partner - row) * INPUT_WORDS
                inputs, scales = load_paired_inputs(upper, lower), _paired_column(upper, lower, INPUT_SCALE)
                negated_sums = _paired_column(upper, lower, first_sum), _paired_column(upper, lower, INPUT_WORDS - 1)
                operands = (inputs, scales, *negated_sums, scratch + group * unpacked_words)
                a, b = add_links(a, 0, operands), add_links(b, 1, operands)
                c, d = add_links(c, 2, operands), add_links(d, 3, operands)
            _store_rows(upper_y, lower_y, a, b)
            _store_rows(upper_y + LANES, lower_y + LANES, c, d)

    return ChunkProduct(_begin, unpacker(kind, unpacked_words, pair_steps, _store_factors), multiply, _end)
