"""The CPU backend's Gumbel noise: the same Threefry bits, and the same formula in the GPU's logarithms."""

import triton
import triton.language as tl

_BELOW_ONE = tl.constexpr(1 - 2**-24)
_ROTATIONS = tl.constexpr(0x0D_0F_1A_06_11_1D_10_18)  # a byte each, the first on top


@triton.jit
def _turn(first: tl.tensor, second: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return first + second, ((second << BITS) | (second >> (32 - BITS))) ^ (first + second)


@triton.jit
def _threefry(key: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    k0, k1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    k2 = k0 ^ k1 ^ 0x1BD11BDA
    first, second = first + k0, tl.zeros_like(first) + second + k1
    for turn in tl.static_range(20):
        first, second = _turn(first, second, _ROTATIONS >> (56 - 8 * (turn % 8)) & 0xFF)
        if turn % 4 == 3:
            k0, k1, k2 = k1, k2, k0
            first, second = first + k0, second + k1 + (turn // 4 + 1)
    return first


@triton.jit
def gumbel(key: tl.tensor, output_index: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    bits = _threefry(key, token_ids.to(tl.uint32), output_index.to(tl.uint32)) >> 1
    v = tl.minimum(bits.to(tl.float32) * 2.0**-31 + 2.0**-32, _BELOW_ONE)
    rest = 1.0 - v
    return -tl.log((v - (1.0 - rest)) / rest - tl.log(rest))
