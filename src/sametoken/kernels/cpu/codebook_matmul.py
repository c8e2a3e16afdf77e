"""Products and embeddings with codebook types, whose weights are decoded a chunk of a panel at a time.

Order: that of `integer_matmul`, whose kernel multiplies the decoded chunk. Only the decoder is a type's own.

A panel's block holds the file's own bytes, transposed as `gguf_layouts` describes.
"""

import functools

from ...utils.weight_types import CodebookType
from ..codebook_readers import READERS, SMALL_OFFSET
from ..constants import GROUP, PANEL
from ..gguf_layouts import Packing
from ..language.compiler import Kernel
from ..language.cpu.threads import call_entry
from ..language.pointers import Address, Floats, Ints, Longs, as_address, as_floats, as_ints, store_longs
from ..language.shorts import load_float16
from ..language.vectors import LANES
from ..layouts import MAX_FACTORS, STEPS, Layout
from .integer_matmul import after_unpacking, unpacked_layout
from .walk import Method

_ARGUMENT_LONGS = LANES // 2
EMBED_SCRATCH_FLOATS = 2 * _ARGUMENT_LONGS + (STEPS + MAX_FACTORS) * PANEL


def codebook_packing(kind: CodebookType) -> Packing:
    num_factors = int(kind.scale_start is not None)
    first_word = 0 if kind.scale_start else 2 * num_factors
    return Packing(kind.scale_start or 0, num_factors, first_word, kind.num_bytes // 4, 0, -1)


@functools.cache
def decoded_layout(kind: CodebookType) -> Layout:
    _, offset, num_runs = READERS[kind.name]
    return unpacked_layout(num_runs, False, True, STEPS if offset <= SMALL_OFFSET else 0)._replace(offset=offset)


@functools.cache
def decoder(kind: CodebookType) -> Kernel:
    """It is a `Method.unpacker`."""
    read, packing, group_words = READERS[kind.name].read, codebook_packing(kind), decoded_layout(kind).num_words
    block_groups, block_words, scale_words = kind.num_weights // GROUP, packing.panel_words, packing.num_factors * LANES

    def decode(start: int, stop: int, part: int, target: Ints, panel: Ints, tables: Ints) -> None:
        for index in range(2 * (start // GROUP), 2 * (stop // GROUP)):
            number, half = index // 2, index % 2
            block, lines = (
                panel + number // block_groups * block_words,
                target + (number - start // GROUP) * group_words,
            )
            unit = load_float16(block + half * LANES // 2)
            read(block + (scale_words + half * LANES), number % block_groups, unit, tables, lines + half * LANES)

    decode.__name__ = f"decode_{kind.name}"
    return Kernel(decode)


def codebook_method(kind: CodebookType) -> Method:
    return after_unpacking(decoded_layout(kind), decoder(kind))


@Kernel
def embed_decoded(
    start: int,
    stop: int,
    part: int,
    scratch: Longs,
    ids: Ints,
    weights: Address,
    panel_bytes: int,
    depth: int,
    decode: int,
    tables: Address,
    offset: int,
    run_steps: int,
    y: Floats,
    stride: int,
) -> None:
    """Reads the weights as the products do. `decode` is the entry of the type's `decoder`."""
    decoded = as_ints(scratch + _ARGUMENT_LONGS)
    for row in range(start, stop):
        store_longs(scratch, (weights + ids[row] // PANEL * panel_bytes, tables))
        output = decoded + ids[row] % PANEL
        for first in range(0, depth, GROUP):
            call_entry(decode, first, first + GROUP, 0, as_address(decoded), scratch)
            for step in range(STEPS):
                four, scale = output[step * PANEL], as_floats(output)[(STEPS + (step >= run_steps)) * PANEL]
                for byte in range(4):
                    y[row * stride + first + 4 * step + byte] = scale * (((four >> 8 * byte) & 0xFF) - offset)
