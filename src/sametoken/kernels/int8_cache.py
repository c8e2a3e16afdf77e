"""Keys and values as bytes, with a scale for each token and head: the largest magnitude over 127.

Keys often have a few large channels, which would make the steps coarse for the rest. So keys and queries first pass
through fixed signs and a Hadamard matrix, which leaves their dot products as they were. Its size is the largest power
of two that divides `head_dim`. Below 16 there is none.

The two bytes of a dot product's pair are neighbours: keys lie as [head_dim / 2][16][2], and values as [8][head_dim][2].

Attention's two products are then of integers: bytes by 16 bits. A query is rotated as the keys were, and rounded to 15
bits with one scale. A score is their exact dot product, times the product of the two scales. A query's weights are
multiplied by their values' scales, and rounded to 16 bits with one scale for each 64 keys of the sequence. An output is
one chain over those blocks of `fma(dot product, scale, sum)`.
"""

from .constants import PAGE_SIZE
from .functions import maximum
from .language.across_lanes import lane, lane_max, lane_sum
from .language.pointers import Floats, Weights
from .language.primitive import inline
from .language.sharing import lane_share, shared_lane, shared_range, store_scalar
from .language.shorts import store_shorts
from .language.vectors import LANES, Vec, fma, lane_numbers, load, select, splat, store
from .reductions import load_or
from .rounding import hadamard, integers, magnitude, rounded, signed
from .softmax import is_seen

SCALE_BYTES = 2 * PAGE_SIZE * 4
"""After a head's values in a page come the keys' scales, and then the values'."""

MAX_HEAD_DIM = 1024  # so that a score stays within 32 bits
WEIGHT_BLOCK = 64  # the keys whose weights share a scale
_LARGEST_QUERY, _LARGEST_WEIGHT = 16383.0, 32767.0


@inline
def rotated(source: Floats, spare: Floats, head_dim: int, is_query: bool) -> Floats:
    """Where the result is. A query takes the division that both owe."""
    if head_dim % LANES:
        return source
    size, distance = head_dim & -head_dim, LANES
    for first in range(0, head_dim, LANES):
        store(spare + first, hadamard(signed(load(source + first), lane_numbers())) * (1 / size if is_query else 1.0))
    while distance < size:
        for first in range(0, head_dim, LANES):
            if not first & distance:
                a, b = load(spare + first), load(spare + (first + distance))
                store(spare + first, a + b)
                store(spare + (first + distance), a - b)
        distance *= 2
    return spare


@inline
def scales_for(source: Floats, head_dim: int, largest: float) -> tuple[float, Vec]:
    """The scale, which is NaN if a value is not finite, and its inverse."""
    peak, poison = splat(0.0), splat(0.0)
    for first in range(0, head_dim, LANES):
        values = load_or(source, first, head_dim, 0.0)
        peak, poison = maximum(magnitude(values), peak), fma(values, 0.0, poison)
    peak = splat(lane_max(peak))
    return lane(peak * (1 / largest) + lane_sum(poison), 0), select(peak > 1e-30, largest / peak, 0.0)


@inline
def write_int8(target: Weights, pair_stride: int, stride: int, source: Floats, head_dim: int) -> float:
    """Pairs of elements are `pair_stride` apart, and a pair's two `stride`. Returns the scale."""
    scale, inverse = scales_for(source, head_dim, 127.0)
    for first in range(0, head_dim, LANES):
        codes = integers(rounded(load(source + first) * inverse))
        for k in shared_range(lane_share(), 0, min(LANES, head_dim - first), 1):
            store_scalar(target + ((first + k) // 2 * pair_stride + k % 2 * stride), shared_lane(codes, k))
    return scale


@inline
def store_rounded(target: Floats, values: Vec, inverse: Vec) -> None:
    """They take 8 words, as pairs of 16-bit integers."""
    store_shorts(target, integers(rounded(values * inverse)))


@inline
def round_query(target: Floats, source: Floats, spare: Floats, head_dim: int) -> float:
    """Writes its pairs to `target`, which may be `spare`, and returns its scale."""
    source = rotated(source, spare, head_dim, True)
    scale, inverse = scales_for(source, head_dim, _LARGEST_QUERY)
    for first in range(0, head_dim, LANES):
        store_rounded(target + first // 2, load(source + first), inverse)
    return scale


@inline
def scaled_weights(weights: Vec, value_scales: Vec, key: int, low: int, high: int) -> Vec:
    """Those of keys that the query does not see are zero, whatever their slots hold."""
    return select(is_seen(key, low, high), weights * value_scales, 0.0)


@inline
def weight_scales(largest: Vec, sums: Vec) -> tuple[float, Vec]:
    """A block's scale, which is NaN if a weight is not finite, and its inverse, from its `scaled_weights`."""
    peak = splat(lane_max(largest))
    inverse = select(peak > 1e-30, _LARGEST_WEIGHT / peak, 0.0)
    return lane(peak * (1 / _LARGEST_WEIGHT) + splat(lane_sum(sums)) * 0.0, 0), inverse
