"""The types in which weights are stored as blocks, each described by one record of plain data.

The loader, the kernels and the tests all derive from these records. docs/development/weight-types.md says how to add
one. An array of blocks is [output, block of inputs], so it can be sliced and stacked like any other matrix.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np


class Bits(NamedTuple):
    """`width` bits of each weight's code, which lie in the block from the byte `start` on.

    The lowest bits of `span` bytes belong to `span` consecutive weights, and their next bits to the next weights. When
    these bytes are full, the next `span` bytes follow.
    """

    start: int
    width: Literal[1, 2, 4, 8]
    span: int


class Multipliers(NamedTuple):
    """An integer for each run of weights, which lie in the block from the byte `start` on.

    "int8" is a signed byte for each 16 weights. The other two are the six bits for each 32 weights that Q4_K packs
    into twelve bytes.
    """

    start: int
    encoding: Literal["int8", "k_scales", "k_minima"]


class Factor(NamedTuple):
    """A number at the byte `start` of a block, times any `multipliers`. "e8m0" is a byte that holds a power of two."""

    start: int
    multipliers: Multipliers | None = None
    encoding: Literal["float16", "e8m0"] = "float16"
    is_negated: bool = False


@dataclass(frozen=True)
class BlockType:
    name: str
    num_weights: int  # in a block
    num_bytes: int

    @property
    def dtype(self) -> np.dtype[Any]:
        """An item is one block's bytes. Its only field is named for the type."""
        return np.dtype([(self.name, f"V{self.num_bytes}")])


@dataclass(frozen=True)
class GgufType(BlockType):
    """A type that runs on integer kernels, under its name in GGUF. A weight is `scale * (code - offset) + minimum`."""

    _: KW_ONLY
    codes: Bits
    high_bits: Bits | None = None  # which go above those of `codes`
    encoding: Literal["unsigned", "int8", "e2m1"] = "unsigned"  # of a code
    offset: int = 0
    scale: Factor
    minimum: Factor | None = None


_K_SCALE = Factor(0, Multipliers(4, "k_scales"))
_K_MINIMUM = Factor(2, Multipliers(4, "k_minima"), is_negated=True)
_Q6_K_SCALE = Factor(208, Multipliers(192, "int8"))
_GGUF_TYPES = (
    GgufType("Q4_0", 32, 18, codes=Bits(2, 4, 16), offset=8, scale=Factor(0)),
    GgufType("Q4_1", 32, 20, codes=Bits(4, 4, 16), scale=Factor(0), minimum=Factor(2)),
    GgufType("Q5_0", 32, 22, codes=Bits(6, 4, 16), high_bits=Bits(2, 1, 1), offset=16, scale=Factor(0)),
    GgufType("Q8_0", 32, 34, codes=Bits(2, 8, 32), encoding="int8", scale=Factor(0)),
    GgufType("Q4_K", 256, 144, codes=Bits(16, 4, 32), scale=_K_SCALE, minimum=_K_MINIMUM),
    GgufType("Q5_K", 256, 176, codes=Bits(48, 4, 32), high_bits=Bits(16, 1, 32), scale=_K_SCALE, minimum=_K_MINIMUM),
    GgufType("Q6_K", 256, 210, codes=Bits(0, 4, 64), high_bits=Bits(128, 2, 32), offset=32, scale=_Q6_K_SCALE),
    GgufType("MXFP4", 32, 17, codes=Bits(1, 4, 16), encoding="e2m1", scale=Factor(0, encoding="e8m0")),
)
GGUF_TYPES = {each.name: each for each in _GGUF_TYPES}

MXFP4 = BlockType("mxfp4", 32, 17)
"""As safetensors files hold it: an "e8m0" scale, then E2M1 floats, the earlier of each pair in the low nibble."""

BLOCK_TYPES: dict[str, BlockType] = {MXFP4.name: MXFP4, **GGUF_TYPES}


def block_type_of(values: np.ndarray[Any, Any]) -> BlockType | None:
    """The type of an array's blocks, or None if it holds floats."""
    return BLOCK_TYPES[values.dtype.names[0]] if values.dtype.names else None
