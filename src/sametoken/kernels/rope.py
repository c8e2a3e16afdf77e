"""Rotary position embeddings."""

import numpy as np

from .functions import cos_sin
from .language.compiler import Kernel
from .language.partial import store_run
from .language.pointers import Floats, Ints
from .language.sharing import group_share, lane_share, outer_prange, shared_range, store_scalar
from .language.vectors import (
    LANES,
    load,
)


@Kernel
def rope_angles(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    positions: Ints,
    frequencies: Floats,
    num_pairs: int,
    y: Floats,
    stride: int,
    factor: float,
) -> None:
    """Each row's cosines, then its sines. The angle is rounded to float32 first, as it was in training."""
    (group, num_groups), (lane, num_lanes) = group_share(), lane_share()
    for row in range(start, stop):
        for pair in shared_range((group * num_lanes + lane, num_groups * num_lanes), 0, num_pairs, 1):
            angle = np.float32(positions[row]) * frequencies[pair]
            cos, sin = cos_sin(np.float64(angle))
            store_scalar(y + (row * stride + pair), cos * factor)
            store_scalar(y + (row * stride + num_pairs + pair), sin * factor)


@Kernel
def rope(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    angles: Floats,
    angles_stride: int,
    y: Floats,
    y_stride: int,
    num_heads: int,
    head_dim: int,
    num_pairs: int,
) -> None:
    heads, share = outer_prange(num_heads)
    for row in range(start, stop):
        cosines = angles + row * angles_stride
        for head in heads:
            source, target = x + (row * x_stride + head * head_dim), y + (row * y_stride + head * head_dim)
            second, sines = source + num_pairs, cosines + num_pairs
            for k in shared_range(share, 0, num_pairs, LANES):
                turned = load(source + k) * load(cosines + k) - load(second + k) * load(sines + k)
                store_run(target + k, turned, num_pairs - k)
            for k in shared_range(share, 0, num_pairs, LANES):
                turned = load(second + k) * load(cosines + k) + load(source + k) * load(sines + k)
                store_run(target + (num_pairs + k), turned, num_pairs - k)
            for k in shared_range(share, 2 * num_pairs, head_dim, LANES):
                store_run(target + k, load(source + k), head_dim - k)
