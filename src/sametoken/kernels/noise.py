"""Counter-based Gumbel noise: a pure function of a 64-bit key, an output index and a token id."""

from .functions import log
from .language.primitive import inline
from .language.vectors import Vec, fma, select, splat, to_floats

_KEY_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_BELOW_ONE = 1 - 2**-24


@inline
def threefry(key: int, first: Vec, second: Vec) -> Vec:
    """The first word of Threefry-2x32 with 20 rounds (Salmon and others, 2011). The key's low half comes first."""
    k0, k1 = splat(key), splat(key >> 32)
    k2 = k0 ^ k1 ^ _KEY_PARITY
    first, second = first + k0, second + k1
    for injection in range(5):
        for turn in range(4):
            bits = _ROTATIONS[4 * (injection & 1) + turn]
            first += second
            second = ((second << bits) | (second >> (32 - bits))) ^ first
        k0, k1, k2 = k1, k2, k0
        first, second = first + k0, second + k1 + (injection + 1)
    return first


@inline
def gumbel(key: int, output_index: int, token_ids: Vec) -> Vec:
    """-log(-log(1 - v)) for a uniform v strictly inside (0, 1).

    A rare token wins only with large noise, which comes from v near 0, where float32 keeps all 31 random bits.
    """
    v = fma(to_floats(threefry(key, token_ids, splat(output_index)) >> 1), 2.0**-31, 2.0**-32)
    v = select(v < _BELOW_ONE, v, _BELOW_ONE)
    rest = 1.0 - v
    rounding = (v - (1.0 - rest)) / rest  # what the subtraction lost
    return 0.0 - log(rounding - log(rest))
