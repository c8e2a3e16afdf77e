"""How the integer product reads the "symmetric" and "grouped" blocks of quantised safetensors.

A symmetric block lies as those of `quantize="int4"` do, and shares their kernels. A grouped one is [word][output]: the
word that holds the scale and the zero point, and then the codes. The product takes the middle code off each, and the
rest of the zero point is a minimum. That is a scale of 16 bits times an integer of 8, so it is exact.
"""

from ..utils.scaled_blocks import ZERO_POINT_MASK
from ..utils.weight_types import SCALED_TYPES, ScaledType
from .constants import GROUP, PANEL
from .language.pointers import Ints
from .language.primitive import inline
from .language.vectors import LANES, Vec, from_bits, load_words, to_floats
from .layouts import BY_BITS, Layout
from .readers import STEPS


@inline
def _scale(block: Ints, half: int, group: int, run: int) -> Vec:
    return from_bits(load_words(block + half * LANES) & ~ZERO_POINT_MASK)


def _grouped_layout(kind: ScaledType) -> Layout:
    plain, offset, group_words = BY_BITS[kind.bits].codes, 1 << kind.bits - 1, kind.bits * PANEL

    @inline
    def codes(block: Ints, half: int, group: int, step: int) -> Vec:
        return plain(block + (PANEL - LANES + group * group_words), half, 0, step)

    @inline
    def minimum(block: Ints, half: int, group: int, run: int) -> Vec:
        zero_points = load_words(block + half * LANES) & ZERO_POINT_MASK
        return _scale(block, half, group, run) * to_floats(zero_points - offset)

    return Layout(
        kind.name,
        codes,
        _scale,
        num_words=kind.num_bytes * PANEL // 4,
        offset=offset,
        minimum=minimum,
        num_groups=kind.num_weights // GROUP,
        short_steps=STEPS if kind.bits == 4 else 0,
        is_bytes=kind.bits == 8,
    )


GROUPED_LAYOUTS = {kind: _grouped_layout(kind) for kind in SCALED_TYPES.values() if kind.form == "grouped"}
LAYOUTS = {kind: BY_BITS[kind.bits] for kind in SCALED_TYPES.values() if kind.form == "symmetric"} | GROUPED_LAYOUTS
