"""Loops that do nothing but read memory, or nothing but multiply and add in registers."""

import functools

from ..constants import LANES
from ..language.compiler import BlockKernel
from ..language.cuda.blocks import float_registers, get_four_words, group_index, lane_index, own, put, word_registers
from ..language.cuda.dots import mma
from ..language.loops import unrolled, unrolled_by
from ..language.pointers import Floats, Ints
from ..language.vectors import bits_of, fma, from_bits, load, splat

_NUM_GROUPS = 16
NUM_THREADS = _NUM_GROUPS * LANES
WORDS_PER_TASK = 16 * 4 * NUM_THREADS
NUM_SUMS = 16  # of each thread. None waits for another
BYTE_PRODUCTS_PER_ROUND = NUM_SUMS * 32  # a thread's share

_block_kernel = functools.partial(BlockKernel, num_groups=_NUM_GROUPS)


@_block_kernel
def read_device_memory(start: int, stop: int, part: int, scratch: Floats, data: Ints, seen: Ints) -> None:
    """`data` is zeros, so nothing is written. The compiler cannot know that, and must keep the reads."""
    thread, bits = group_index() * LANES + lane_index(), splat(0)
    for offset in unrolled(range(0, WORDS_PER_TASK, 4 * NUM_THREADS)):
        first, second, third, fourth = get_four_words(data + (start * WORDS_PER_TASK + offset + 4 * thread))
        bits = bits | first | second | third | fourth
    if own(bits):
        put(seen + thread, bits)


@_block_kernel
def multiply_add_in_registers(
    start: int, stop: int, part: int, scratch: Floats, zeros: Floats, num_rounds: int
) -> None:
    """The compiler must not know that the values are zeros, or equal."""
    thread, sums = group_index() * LANES + lane_index(), float_registers(NUM_SUMS)
    for index in unrolled(range(NUM_SUMS)):
        sums[index] = load(zeros + index * LANES)
    for _ in unrolled_by(8, range(num_rounds)):
        for index in unrolled(range(NUM_SUMS)):
            sums[index] = fma(sums[index], sums[index], sums[index])
    for index in unrolled(range(NUM_SUMS)):
        put(scratch + (index * NUM_THREADS + thread), sums[index])


@_block_kernel
def multiply_bytes(start: int, stop: int, part: int, scratch: Floats, zeros: Floats, num_rounds: int) -> None:
    """On the tensor cores."""
    thread, sums, word = group_index() * LANES + lane_index(), word_registers(NUM_SUMS), bits_of(load(zeros))
    for index in unrolled(range(NUM_SUMS)):
        sums[index] = bits_of(load(zeros + index * LANES))
    for _ in unrolled_by(8, range(num_rounds)):
        for at in unrolled(range(0, NUM_SUMS, 4)):
            totals = mma((word, word, word, word), (word, word), (sums[at], sums[at + 1], sums[at + 2], sums[at + 3]))
            sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = totals
    for index in unrolled(range(NUM_SUMS)):
        put(scratch + (index * NUM_THREADS + thread), from_bits(sums[index]))
