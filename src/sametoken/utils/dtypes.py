"""Block formats as NumPy types, so that a matrix of them can be sliced and stacked like any other."""

from typing import Any, NamedTuple

import numpy as np

MXFP4_BLOCK = 32
MXFP4 = np.dtype([("scale", np.uint8), ("codes", np.uint8, MXFP4_BLOCK // 2)])
"""A power of two with a bias of 127, and the E2M1 floats that it scales, the earlier of each pair in the low nibble."""


class BlockType(NamedTuple):
    """An array of it is [output, block of inputs]."""

    dtype: np.dtype[Any]
    num_weights: int


def _opaque(name: str, num_weights: int, num_bytes: int) -> tuple[str, BlockType]:
    return name, BlockType(np.dtype([(name, f"V{num_bytes}")]), num_weights)


GGUF_BLOCKS = dict(
    [
        _opaque("Q4_0", 32, 18),
        _opaque("Q5_0", 32, 22),
        _opaque("Q8_0", 32, 34),
        _opaque("Q4_K", 256, 144),
        _opaque("Q5_K", 256, 176),
        _opaque("Q6_K", 256, 210),
        _opaque("MXFP4", 32, 17),
    ]
)
"""The types of a GGUF file that have integer kernels, by their names there. Each block is the file's own bytes."""

BLOCK_TYPES = {"mxfp4": BlockType(MXFP4, MXFP4_BLOCK), **GGUF_BLOCKS}


def gguf_type_of(dtype: np.dtype[Any]) -> str | None:
    return dtype.names[0] if dtype.names and dtype.names[0] in GGUF_BLOCKS else None
