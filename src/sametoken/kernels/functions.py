"""Elementary functions, built from IEEE operations alone because maths libraries differ in their last bits."""

import math

from .language.primitive import inline
from .language.vectors import Vec, bits_of, fma, from_bits, polynomial, select, to_floats

_LN2_HIGH = 0.693145751953125  # 15 bits, so its product with an exponent is exact
_LN2_LOW = 1.4286068203094173e-06
_LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23  # adding it leaves a small float's nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3

# Highest power first. The first four are Taylor series.
_EXP = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_LOG = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7, -1, -1))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, -1, -1))
# A least-squares fit of P(X > z) / (t * exp(-z * z / 2)) for a standard normal X, in t = 1 / (1 + 0.3 * z).
_NORMAL_TAIL = (
    0.0364374297,
    -0.160266583,
    0.21142898,
    -0.0581639855,
    0.130829966,
    0.0992567069,
    0.120854452,
    0.119623035,
)

_HALF_PI_HIGH = 1.570796325802803  # 29 bits, so its product with a count of quarter turns is exact
_HALF_PI_LOW = 9.920935796805404e-10


@inline
def maximum(a: Vec, b: Vec) -> Vec:
    """`b` where either is NaN."""
    return select(a > b, a, b)


@inline
def clamp(x: Vec, low: Vec, high: Vec) -> Vec:
    """A NaN stays."""
    return select(x > high, high, select(x < low, low, x))


@inline
def exp(x: Vec) -> Vec:
    """Zero below -86, so that it makes no subnormals, which are slow; infinity above 88."""
    rounded = fma(x, _LOG2_E, ROUNDER)
    exponent = rounded - ROUNDER
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    result = polynomial(rest, _EXP) * from_bits((bits_of(rounded) + 127) << 23)
    return select(x < -86.0, 0.0, select(x > 88.0, math.inf, result))


@inline
def log(x: Vec) -> Vec:
    """For positive, normal x. With x = m * 2**e and m near 1, log(m) is 2 * atanh((m - 1) / (m + 1))."""
    biased_exponent = (bits_of(x) + (0x3F800000 - _SQRT_HALF_BITS)) >> 23
    mantissa = from_bits(bits_of(x) - ((biased_exponent - 127) << 23))
    exponent, ratio = to_floats(biased_exponent - 127), (mantissa - 1.0) / (mantissa + 1.0)
    return fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, ratio * polynomial(ratio * ratio, _LOG)))


@inline
def sigmoid(x: Vec) -> Vec:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def tanh(x: Vec) -> Vec:
    """Its error is absolute, about 1e-7, which is all that soft-capping needs."""
    return 1.0 - 2.0 / (1.0 + exp(x + x))


@inline
def softplus(x: Vec) -> Vec:
    """log(1 + e) is corrected for the rounding of 1 + e, which would swamp a small result."""
    e = exp(x)
    total = 1.0 + e
    return select(x < 20.0, select(total == 1.0, e, log(total) * (e / (total - 1.0))), x)


@inline
def silu(x: Vec) -> Vec:
    return x / (1.0 + exp(0.0 - x))


@inline
def gelu_tanh(x: Vec) -> Vec:
    """(1 + tanh(u)) / 2 is computed as 1 / (1 + exp(-2u)), which does not cancel."""
    u = x * fma(x * x, 0.044715, 1.0) * 0.7978845608028654
    return x / (1.0 + exp(u * -2.0))


@inline
def gelu(x: Vec) -> Vec:
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.3, 1.0)
    tail = t * polynomial(t, _NORMAL_TAIL) * exp(x * x * -0.5)
    return x * select(x > 0.0, 1.0 - tail, tail)


@inline
def float16_bits(x: Vec) -> Vec:
    """The nearest float16, ties to even. Beyond its range the largest finite one, so that no infinity is made."""
    magnitude = bits_of(x) & 0x7FFFFFFF
    normal = (magnitude + (0xFFF - (112 << 23)) + ((magnitude >> 13) & 1)) >> 13
    subnormal = bits_of(from_bits(magnitude) + 0.5) - 0x3F000000  # the addition rounds at 2**-24
    bits = select(magnitude < 113 << 23, subnormal, select(normal > 0x7BFF, 0x7BFF, normal))
    return select(magnitude >= 0x7F800000, 0x7E00, bits) | ((bits_of(x) >> 16) & 0x8000)


@inline
def cos_sin(angle: float) -> tuple[float, float]:
    """In float64, for angles from 0 to 2**24."""
    quarters = int(angle * (2 / math.pi) + 0.5)
    rest = angle - quarters * _HALF_PI_HIGH - quarters * _HALF_PI_LOW
    cos = sin = 0.0
    for coefficient in _COS:
        cos = cos * (rest * rest) + coefficient
    for coefficient in _SIN:
        sin = sin * (rest * rest) + coefficient
    sin *= rest
    if quarters & 1:
        cos, sin = -sin, cos
    return (-cos, -sin) if quarters & 2 else (cos, sin)
