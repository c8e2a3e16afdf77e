"""Moves a GGUF file's blocks into the layout of `gguf_layouts`, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...utils.weight_types import BlockType
from ..constants import GROUP, PANEL
from ..gguf_layouts import Packing
from ..language.compiler import Kernel
from ..language.pointers import Address, Floats, Ints
from ..language.primitive import inline
from ..language.shorts import gather_words, store_shorts
from ..language.vectors import LANES, Vec, load_words, splat, store_words
from ..readers import STEPS


@inline
def _bits_by_byte(bits: Vec) -> Vec:
    """Bit `4 * step + byte` becomes bit `step` of that byte."""
    moved = splat(0)
    for index in range(GROUP):
        moved = moved | (((bits >> index) & 1) << (index % 4 * 8 + index // 4))
    return moved


@Kernel
def pack_gguf(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    source: Address,
    num_blocks: int,
    block_bytes: int,
    target: Ints,
    first_factor: int,
    num_factors: int,
    first_word: int,
    num_words: int,
    flipped_bits: int,
    spread_word: int,
) -> None:
    """Items are panels. `source` is the address of [output][block]. The last six arguments are a `Packing`."""
    row_bytes, factor_word = num_blocks * block_bytes, min(first_factor, block_bytes - 4)
    for index in range(start * num_blocks, stop * num_blocks):
        block = target + index * (num_factors * LANES + num_words * PANEL)
        for half in range(2):
            stored = (
                source + (index // num_blocks * PANEL + half * LANES) * row_bytes + index % num_blocks * block_bytes
            )
            factors = gather_words(stored + factor_word, row_bytes) >> (first_factor - factor_word) * 8
            for factor in range(num_factors):
                store_shorts(block + (factor * LANES + half * LANES // 2), factors >> factor * 16)
            lines = block + (num_factors + half) * LANES
            for word in range(num_words):
                store_words(
                    lines + word * PANEL, gather_words(stored + first_word + 4 * word, row_bytes) ^ flipped_bits
                )
            if spread_word >= 0:
                store_words(lines + spread_word * PANEL, _bits_by_byte(load_words(lines + spread_word * PANEL)))


def unpack_gguf(panels: NDArray[np.int32], kind: BlockType, packing: Packing) -> NDArray[Any]:
    """Undoes `pack_gguf`: from [panel, block, word] to the file's [output, block]."""
    num_panels, num_blocks, _ = panels.shape
    lines, end = packing.num_factors * LANES, packing.first_word + 4 * packing.num_words
    factors = panels[..., :lines].view(np.uint16).reshape(num_panels, num_blocks, packing.num_factors, PANEL)
    words = panels[..., lines:].view(np.uint32).reshape(num_panels, num_blocks, -1, PANEL) ^ packing.flipped_bits
    if packing.spread_word >= 0:
        spread = words[:, :, packing.spread_word]
        # The product gathers the lowest bit of each byte into bits 24 to 27.
        spread[:] = sum(((spread >> step) & 0x01010101) * 0x01020408 >> 24 << 4 * step for step in range(STEPS))
    blocks = np.empty((num_panels, PANEL, num_blocks, kind.num_bytes), np.uint8)
    # A factor of one byte takes the next byte along, so the words are written after it.
    stored_factors = blocks[..., packing.first_factor :][..., : 2 * packing.num_factors]
    stored_factors.view(np.uint16).transpose(0, 2, 3, 1)[:] = factors
    blocks[..., packing.first_word : end].view(np.uint32).transpose(0, 2, 3, 1)[:] = words
    return blocks.view(kind.dtype).reshape(-1, num_blocks)
