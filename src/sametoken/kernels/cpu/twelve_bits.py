"""Keeps bfloat16 weights in 12 bits, with no loss, so that decoding reads a quarter less.

A weight's high byte is its sign and all but one bit of its exponent. Nearly every one is among the 8 magnitudes from
its block's largest down, so a nibble names it. A *line* is 64 weights: a panel's, for two inputs. A line with any
other high byte is an *exception*, and keeps all 64 of those in the matrix's side.

A panel is a header for each block of SUM_BLOCK inputs, padded to whole vectors, and then its lines. Each line is its
low bytes and then its nibbles. A header is a bit for each line that is an exception, the place of the first of those
in the side, and the block's least magnitude.
"""

import functools
from typing import Any

from ...utils.floats import BFLOAT16
from ..constants import GROUP, PANEL, SUM_BLOCK
from ..language.across_lanes import any_lane, lane, lane_max
from ..language.compiler import Kernel
from ..language.cpu.high_bytes import as_weight_rows, join_bytes, largest_bytes, load_twice, split_bytes, store_nibbles
from ..language.cpu.target import TILE_ROWS, TILE_VECTORS
from ..language.cpu.threads import atomic_add
from ..language.cpu.tiles import rarely, tile_caller
from ..language.nibbles import look_up
from ..language.pointers import Address, Bfloats, Floats, Ints, Longs, as_address, as_ints, as_longs, prefetch
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, from_bits, lane_numbers, load_words, splat, store_words, to_floats
from . import float_packing
from .float_packing import AS_PAIRS, lay_out
from .matmul import MAX_WIDE_ROWS, STAGED, TILE_HEIGHTS, float_method, tile_multiplier
from .walk import Method, method

_HEADER_WORDS, _LINE_WORDS, _BLOCK_LINES = 4, 3 * LANES // 2, SUM_BLOCK // 2
_EACH_BYTE = 0x01010101
# Some registers must be left to unpack in. A first tile, which stores what it unpacks, needs fewer.
_DIRECT_HEIGHTS = TILE_HEIGHTS if TILE_VECTORS == 2 else (4,)
PACKING_SCRATCH_FLOATS = _BLOCK_LINES * PANEL + float_packing.SCRATCH_FLOATS


def _line_start(depth: int, k: int) -> int:
    """The word of a panel at which the line of an even input starts."""
    return -(-depth * _HEADER_WORDS // (SUM_BLOCK * LANES)) * LANES + k // 2 * _LINE_WORDS


_line_at = inline(_line_start)


def panel_words(depth: int) -> int:
    return _line_start(depth, depth)


@inline
def _table(least: int) -> Vec:
    """The high byte that each nibble names, four times over."""
    first = ((lane_numbers() & 1) << 2) | ((lane_numbers() & 2) << 6)  # of each word
    twice = first | (first << 8)
    return (twice | (twice << 16)) + (0x03020100 + least * _EACH_BYTE)


@inline
def _open_block(panel: Any, block: int) -> Any:
    words, side, depth = as_ints(panel[0]), as_ints(panel[1]), panel[2]
    header = words + block // SUM_BLOCK * _HEADER_WORDS
    exceptions = side + header[2] * LANES
    prefetch(exceptions + 4 * LANES)
    return words + _line_at(depth, block), as_longs(as_address(header))[0], exceptions, _table(header[3])


@inline
def _read_line(cursor: Any, column: int) -> Any:
    """Vectors of bfloat16 pairs from `column` on, and the cursor for the next line."""
    line, flags, exceptions, table = cursor
    if rarely(flags & 1):
        high, exceptions = load_words(exceptions + column // 2), exceptions + LANES
    else:
        nibbles = load_twice(line + LANES) >> ((lane_numbers() >> 3 << 2) + column // 4)
        high = look_up(table, nibbles & 15 * _EACH_BYTE)
    return join_bytes(load_words(line + column // 2), high), (line + _LINE_WORDS, flags >> 1, exceptions, table)


@inline
def _read_pair(cursor: Any, column: int, num_columns: int) -> Any:
    (first, second), cursor = _read_line(cursor, column)
    return as_weight_rows(first, second), cursor


@inline
def _open_to_unpack(panel: Any, block: int) -> Any:
    """The panel has a fourth member: where its unpacked weights would start."""
    return panel[3] + block * PANEL, _open_block(panel, block)


@inline
def _unpack_pair(cursor: Any, column: int, num_columns: int) -> Any:
    target, ((first, second), following) = cursor[0], _read_line(cursor[1], column)
    store_words(as_ints(target + 2 * column), first)
    if num_columns > LANES:
        store_words(as_ints(target) + LANES, second)
    return as_weight_rows(first, second), (target + 2 * PANEL, following)


_multiply_and_unpack = tile_multiplier(_open_to_unpack, _unpack_pair, rereads=True)
_with_first_tile = tile_caller(TILE_ROWS, max_wide_rows=MAX_WIDE_ROWS)


@Kernel
def unpack_twelve_bits(
    start: int,
    stop: int,
    num_rows: int,
    target: Bfloats,
    panel: Bfloats,
    side: Ints,
    depth: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    stride: int,
    ahead: Ints,
    share: int,
    log_pages: int,
    next_x: Floats,
) -> None:
    """It multiplies the first tile as it goes, since multiply-adds leave the units free that unpacking needs."""
    operands, fetch = (panel, side, depth, target + -start * PANEL), (ahead, share, log_pages, next_x)
    _with_first_tile(num_rows, _multiply_and_unpack, (x, x_stride, operands, start, stop, y, stride, fetch))


@functools.cache
def twelve_bit_methods() -> tuple[Method, ...]:
    multiply, group_bytes = tile_multiplier(_open_block, _read_pair), 2 * GROUP * _LINE_WORDS
    direct = method("matmul_twelve_bits", BFLOAT16, multiply, _DIRECT_HEIGHTS, MAX_WIDE_ROWS, STAGED, group_bytes)
    unpacked = float_method(BFLOAT16)._replace(unpacker=unpack_twelve_bits, unpacker_multiplies=True)
    return direct, unpacked._replace(tile_heights=(TILE_ROWS,))


@Kernel
def widen_twelve_bits(
    start: int, stop: int, part: int, scratch: Floats, panels: Ints, side: Ints, depth: int, target: Bfloats
) -> None:
    """Items are panels. They get the layout of `matmul`."""
    for index in range(start, stop):
        panel = (panels + index * _line_at(depth, depth), side, depth, target + index * depth * PANEL)
        for block in range(0, depth, SUM_BLOCK):
            cursor = _open_to_unpack(panel, block)
            for _ in range(min(SUM_BLOCK, depth - block) // 2):
                cursor = _unpack_pair(cursor, 0, PANEL)[1]


@Kernel
def embed_twelve_bits(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    ids: Ints,
    table: Ints,
    side: Ints,
    depth: int,
    y: Floats,
    stride: int,
) -> None:
    for row in range(start, stop):
        panel, output = table + ids[row] // PANEL * _line_at(depth, depth), ids[row] % PANEL
        for block in range(0, depth, SUM_BLOCK):
            cursor = _open_block((panel, side, depth), block)
            for k in range(block, min(block + SUM_BLOCK, depth), 2):
                (left, right), cursor = _read_line(cursor, 0)
                pairs = left if output < LANES else right
                y[row * stride + k] = lane(from_bits(pairs << 16), output % LANES)
                y[row * stride + k + 1] = lane(from_bits(pairs & -0x10000), output % LANES)


@inline
def _pack_block(pairs: Ints, num_lines: int, header: Ints, lines: Ints, side: Ints, num_used: Longs) -> None:
    """The exceptions first take the place of `pairs` that have been read."""
    peaks = splat(7 << 24)
    for vector in range(2 * num_lines):
        peaks = largest_bytes(peaks, load_words(pairs + vector * LANES) & 0x7F007F00)
    least, flags, count = int(lane_max(to_floats(largest_bytes(peaks, peaks << 16) >> 24))) - 7, 0, 0
    for line in range(num_lines):
        low, high = split_bytes(load_words(pairs + line * PANEL), load_words(pairs + (line * PANEL + LANES)))
        above = (high | 0x80 * _EACH_BYTE) - least * _EACH_BYTE  # a byte keeps its top bit unless it is below
        store_words(lines + line * _LINE_WORDS, low)
        store_nibbles(lines + (line * _LINE_WORDS + LANES), (above & 7 * _EACH_BYTE) | ((high >> 4) & 8 * _EACH_BYTE))
        if any_lane((((above ^ -1) >> 7) & _EACH_BYTE) > 0):
            store_words(pairs + count * LANES, high)
            flags, count = flags | 1 << line, count + 1
    first = atomic_add(num_used, count)
    as_longs(as_address(header))[0], header[2], header[3] = flags, first, least
    for line in range(count):
        store_words(side + (first + line) * LANES, load_words(pairs + line * LANES))


@Kernel
def pack_twelve_bits(
    start: int,
    stop: int,
    part: int,
    scratch: Ints,
    source: Address,
    row_bytes: int,
    target: Ints,
    depth: int,
    side: Ints,
    num_used: Longs,
) -> None:
    """Items are panels. `num_used` counts the exceptions in the side, which has room for every line."""
    for index in range(start, stop):
        rows, panel = source + index * PANEL * row_bytes, target + index * _line_at(depth, depth)
        for block in range(0, depth, SUM_BLOCK):
            num_lines, header = min(SUM_BLOCK, depth - block) // 2, panel + block // SUM_BLOCK * _HEADER_WORDS
            lay_out(rows + 2 * block, row_bytes, num_lines, AS_PAIRS, scratch, scratch + _BLOCK_LINES * PANEL)
            _pack_block(scratch, num_lines, header, panel + _line_at(depth, block), side, num_used)
