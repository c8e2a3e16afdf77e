"""Loops that do nothing but read memory, or nothing but multiply and add in registers."""

import functools

from ..constants import LANES
from ..language.compiler import BlockKernel
from ..language.cuda.blocks import float_registers, get_four_words, group_index, lane_index, own, put
from ..language.loops import unrolled, unrolled_by
from ..language.pointers import Floats, Ints
from ..language.vectors import fma, load, splat

_NUM_GROUPS = 16
NUM_THREADS = _NUM_GROUPS * LANES
WORDS_PER_TASK = 16 * 4 * NUM_THREADS
FMAS_PER_ROUND = 16  # of each thread. None waits for another
SUMS_PER_BLOCK = FMAS_PER_ROUND * NUM_THREADS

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
    sums = float_registers(FMAS_PER_ROUND)
    for index in unrolled(range(FMAS_PER_ROUND)):
        sums[index] = load(zeros + index * LANES)
    for _ in unrolled_by(8, range(num_rounds)):
        for index in unrolled(range(FMAS_PER_ROUND)):
            sums[index] = fma(sums[index], sums[index], sums[index])
    for index in unrolled(range(FMAS_PER_ROUND)):
        put(scratch + (index * NUM_THREADS + group_index() * LANES + lane_index()), sums[index])
