"""Reads rows of a packed matrix as its products do, so that a tied embedding and output head are stored once."""

import functools
from typing import Annotated, Any

from .constants import GROUP, LANES, PANEL
from .language.across_lanes import lane
from .language.compiler import Kernel
from .language.partial import store_first
from .language.pointers import Floats, Ints, PointerType, as_floats, plus_bytes
from .language.sharing import prange
from .language.vectors import from_bits, lane_numbers, load, splat, store, to_floats
from .readers import STEPS, Decoder, PairReader
from .rounding import hadamard, signed

SCRATCH_FLOATS = (STEPS + 4) * PANEL


@functools.cache
def embed_widened(reader: PairReader) -> Kernel:
    read = reader.read

    def embed(
        start: int,
        stop: int,
        part: int,
        scratch: Floats,
        ids: Ints,
        table: Any,
        side: Ints,
        panel_bytes: int,
        depth: int,
        y: Floats,
        stride: int,
    ) -> None:
        for row in range(start, stop):
            panel, output = plus_bytes(table, ids[row] // PANEL * panel_bytes), ids[row] % PANEL
            for k in prange(0, depth, 2):
                even, odd = read(panel, side, output // LANES, k)
                y[row * stride + k], y[row * stride + k + 1] = lane(even, output % LANES), lane(odd, output % LANES)

    embed.__name__, embed.__annotations__["table"] = f"embed_{reader.name}", Annotated[Any, PointerType(reader.dtype)]
    return Kernel(embed)


@functools.cache
def embed_decoded(decoder: Decoder) -> Kernel:
    """A weight's product with its scale is rounded, and then its minimum is taken off."""
    name, decode, block_words, block_groups, offset, num_runs, has_minima = decoder

    def embed(
        start: int,
        stop: int,
        part: int,
        lines: Ints,
        ids: Ints,
        table: Ints,
        side: Ints,
        panel_bytes: int,
        depth: int,
        y: Floats,
        stride: int,
    ) -> None:
        for row in range(start, stop):
            panel, output = plus_bytes(table, ids[row] // PANEL * panel_bytes), ids[row] % PANEL
            codes, factors = lines + output % LANES, as_floats(lines + (STEPS * PANEL + output % LANES))
            for number in prange(0, depth // GROUP, 1):
                decode(
                    panel + number // block_groups * block_words, side, output // LANES, number % block_groups, lines
                )
                for step in range(STEPS):
                    run, four = step * num_runs // STEPS, splat(codes[step * PANEL]) >> ((lane_numbers() & 3) << 3)
                    values = to_floats((four & 0xFF) - offset) * factors[run * PANEL]
                    values = values - factors[(num_runs + run) * PANEL] if has_minima else values
                    store_first(y + (row * stride + number * GROUP + 4 * step), values, 4)

    embed.__name__ = f"embed_{name}"
    return Kernel(embed)


@Kernel
def embed_quantized(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    ids: Ints,
    table: Ints,
    depth: int,
    y: Floats,
    stride: int,
    words: int,
    bits: int,
) -> None:
    """It writes whole groups."""
    num_groups = (depth + GROUP - 1) // GROUP
    for row in range(start, stop):
        half, output = ids[row] % PANEL // LANES, ids[row] % LANES
        for number in prange(0, num_groups, 1):
            group, target = (
                table + (ids[row] // PANEL * num_groups + number) * words,
                y + (row * stride + number * GROUP),
            )
            for k in range(GROUP):
                word = group[(1 + k // 4 % bits * 2 + half) * LANES + output] >> (k % 4 * 8 + k // (4 * bits) * 4)
                target[k] = (word & (1 << bits) - 1) - (1 << bits - 1)
            scale = from_bits(splat(group[output] << (16 - 16 * half)) & -0x10000)
            low, high = hadamard(load(target)), hadamard(load(target + LANES))
            store(target, signed(low + high, lane_numbers()) * scale)
            store(target + LANES, signed(low - high, lane_numbers()) * scale)
