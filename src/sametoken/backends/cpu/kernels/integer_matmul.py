"""Matrix products of quantised weights and activations, laid out as `quantize` describes.

Order: a group's dot product is an exact integer. An output is one chain over the groups, ascending, of
`fma(dot product, weight scale * activation scale, sum)`.

A group's weights stay in registers while the rows go by, so they are unpacked once, and read from memory at an even
pace however many rows there are.
"""

from typing import Any

from ..simd.compiler import Kernel
from ..simd.integers import INT8_BIAS, add_dot, load_words, splat_word
from ..simd.pointers import Floats, Ints, prefetch
from ..simd.primitive import inline
from ..simd.vectors import LANES, Vec, fma, from_bits, load, store, to_floats
from .matmul import PANEL
from .quantize import INPUT_OFFSET, INPUT_SCALE, INPUT_WORDS

MAX_ROWS = 96  # whose sums stay in the first-level cache
SCRATCH_FLOATS = MAX_ROWS * PANEL
_PREFETCH_WORDS = 1024
_BIAS_BYTES = -0x7F7F7F80 if INT8_BIAS else 0  # 0x80 in each byte


@inline
def _four_lines(lines: Ints) -> tuple[Vec, ...]:
    return load_words(lines), load_words(lines + PANEL), load_words(lines + 2 * PANEL), load_words(lines + 3 * PANEL)


@inline
def _biased(lines: tuple[Vec, ...]) -> tuple[Vec, ...]:
    return lines[0] ^ _BIAS_BYTES, lines[1] ^ _BIAS_BYTES, lines[2] ^ _BIAS_BYTES, lines[3] ^ _BIAS_BYTES


@inline
def _nibbles(lines: tuple[Vec, ...], shift: int) -> tuple[Vec, ...]:
    mask = 0x0F0F0F0F
    return (
        (lines[0] >> shift) & mask,
        (lines[1] >> shift) & mask,
        (lines[2] >> shift) & mask,
        (lines[3] >> shift) & mask,
    )


@inline
def _steps(lines: Ints, bits: int) -> tuple[Vec, ...]:
    """Half a panel's weights for the eight steps of a group."""
    if bits == 8:
        return _biased(_four_lines(lines)) + _biased(_four_lines(lines + 4 * PANEL))
    return _nibbles(_four_lines(lines), 0) + _nibbles(_four_lines(lines), 4)


@inline
def _add_row(sums: Floats, x: Floats, low: Any, high: Any, scales: Vec) -> None:
    low_dot = high_dot = splat_word(x + INPUT_OFFSET)
    for step in range(8):
        inputs = splat_word(x + step)
        low_dot, high_dot = add_dot(low_dot, low[step], inputs), add_dot(high_dot, high[step], inputs)
    store(sums, fma(to_floats(low_dot), from_bits(scales << 16) * x[INPUT_SCALE], load(sums)))
    store(sums + LANES, fma(to_floats(high_dot), from_bits(scales & -0x10000) * x[INPUT_SCALE], load(sums + LANES)))


@inline
def _multiply(
    sums: Floats, num_rows: int, x: Floats, group_stride: int, group: Ints, num_groups: int, bits: int
) -> None:
    for _ in range(num_groups):
        for line in range(2 * bits + 1):
            prefetch(group + (_PREFETCH_WORDS + line * LANES))
        low, high, scales = _steps(group, bits), _steps(group + LANES, bits), load_words(group + bits * PANEL)
        for row in range(num_rows):
            _add_row(sums + row * PANEL, x + row * INPUT_WORDS, low, high, scales)
        x, group = x + group_stride, group + (bits * PANEL + LANES)


@Kernel
def integer_matmul(
    start: int,
    stop: int,
    part: int,
    sums: Floats,
    staged: Floats,
    group_stride: int,
    weights: Ints,
    num_groups: int,
    width: int,
    part_width: int,
    y: Floats,
    stride: int,
    bits: int,
) -> None:
    """A part is `part_width` of the outputs."""
    x, num_rows = staged + start * INPUT_WORDS, stop - start
    for column in range(part * part_width, min((part + 1) * part_width, width), PANEL):
        for k in range(0, num_rows * PANEL, LANES):
            store(sums + k, 0.0)
        panel = weights + column // PANEL * num_groups * (bits * PANEL + LANES)
        if bits == 8:  # a constant in each branch, so that the loops unroll
            _multiply(sums, num_rows, x, group_stride, panel, num_groups, 8)
        else:
            _multiply(sums, num_rows, x, group_stride, panel, num_groups, 4)
        for k in range(0, num_rows * PANEL, LANES):
            store(y + ((start + k // PANEL) * stride + column + k % PANEL), load(sums + k))
