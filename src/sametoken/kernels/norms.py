"""RMSNorm and LayerNorm, as a kernel of their own and for the products that begin with one."""

from .language.across_lanes import lane_sum
from .language.compiler import Kernel
from .language.cuda.blocks import float_registers
from .language.loops import burst, burst_size, vectors_in_bursts
from .language.partial import store_run
from .language.pointers import Floats
from .language.primitive import inline
from .language.sharing import Share, outer_prange, shared_range
from .language.vectors import LANES, Vec, fma, lane_numbers, load, select, splat, square_root
from .reductions import load_or, row_sum

_SQUARES_BURST = 32
NORM_BURST = 8  # vectors that a lane group writes. With fewer, more groups would repeat the statistics


@inline
def row_statistics(source: Floats, width: int, centered: int, epsilon: float) -> tuple[Vec, Vec]:
    """The mean and the inverse of the deviation. Order: as in `reductions`, the squares by fused multiply-add."""
    mean = splat(row_sum(source, width)) / width if centered else splat(0.0)
    squares = splat(0.0)
    for k in vectors_in_bursts(_SQUARES_BURST, width):
        deviation = select(lane_numbers() < width - k, load_or(source, k, width, 0.0) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    return mean, 1.0 / square_root(splat(lane_sum(squares)) / width + epsilon)


@inline
def normalized(source: Floats, k: int, statistics: tuple[Vec, Vec], weight: Floats, bias: Floats, has_bias: int) -> Vec:
    """The 16 columns from `k` on."""
    mean, inverse = statistics
    biases = load(bias + k) if has_bias else splat(0.0)
    result = (load(source + k) - mean) * inverse * load(weight + k)
    return result + biases if has_bias else result


@inline
def normalize_row(
    source: Floats,
    target: Floats,
    width: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    centered: int,
    epsilon: float,
    share: Share,
) -> None:
    """Each lane group that has a share of the columns computes the statistics for itself."""
    statistics, results = row_statistics(source, width, centered, epsilon), float_registers(NORM_BURST)
    last = (width - 1) // LANES * LANES
    for first in shared_range(share, 0, width, burst_size(NORM_BURST) * LANES):
        for index in burst(NORM_BURST):
            k = min(first + index * LANES, last) if index else first
            results[index] = normalized(source, k, statistics, weight, bias, has_bias)
        for index in burst(NORM_BURST):
            store_run(target + (first + index * LANES), results[index], width - first - index * LANES)


@Kernel
def normalize(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    num_groups: int,
    width: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    centered: int,
    epsilon: float,
) -> None:
    """Normalise each group of `width` floats."""
    groups, share = outer_prange(num_groups)
    for row in range(start, stop):
        for group in groups:
            source, target = x + (row * x_stride + group * width), y + (row * y_stride + group * width)
            normalize_row(source, target, width, weight, bias, has_bias, centered, epsilon, share)
