"""Lays out the inputs of a product: it gathers the rows, normalises them, and rounds them for an integer product.

Floats are staged as [row][head][input]. Integers are staged as [row][head][group][GROUP_WORDS]: 32 signed bytes, and
then four words for each run. Those are the scale, the first term of the run's dot product, and the negated sum of its
rounded inputs. The first term cancels the weights' offset, and adds the bits of ROUNDER, so that the integer total can
be read as a float and needs no conversion.
"""

from collections.abc import Callable
from typing import Any

from ..constants import GROUP, LANES
from ..functions import ROUNDER
from ..language.across_lanes import lane_sum
from ..language.compiler import Kernel
from ..language.partial import store_first
from ..language.pointers import Floats, Ints
from ..language.primitive import inline
from ..language.sharing import prange
from ..language.vectors import Vec, lane_numbers, load, select, splat, store_bytes, store_private
from ..norms import normalized, row_statistics
from ..readers import STEPS
from ..rounding import integers, mix_and_round_group, negated_sum, round_group

RUN_WORDS = 4
GROUP_WORDS = STEPS + 2 * RUN_WORDS


def _staging_kernel(name: str, group_floats: int, write: Callable[[Floats, Vec, Vec, int, int], None]) -> Kernel:
    def stage(
        start: int,
        stop: int,
        head: int,
        scratch: Floats,
        rows: Ints,
        x: Floats,
        stride: int,
        width: int,
        staged: Floats,
        staged_stride: int,
        offset: int,
        num_runs: int,
        has_norm: int,
        weight: Floats,
        bias: Floats,
        has_bias: int,
        centered: int,
        epsilon: float,
    ) -> None:
        """Each head has `width` inputs. `offset` and `num_runs` are the weights'."""
        num_groups = (width + GROUP - 1) // GROUP
        for row in range(start, stop):
            source = x + (rows[row] * stride + head * width)
            statistics = row_statistics(source, width if has_norm else 0, centered, epsilon)
            norm = (has_norm, statistics, weight, bias, has_bias)
            for number in prange(0, num_groups, 1):
                low, high = (
                    _input(source, number * GROUP, width, norm),
                    _input(source, number * GROUP + LANES, width, norm),
                )
                target = staged + (row * staged_stride + (head * num_groups + number) * group_floats)
                write(target, low, high, offset, num_runs)

    stage.__name__ = name
    return Kernel(stage)


@inline
def _input(source: Floats, k: int, width: int, norm: Any) -> Vec:
    has_norm, statistics, weight, bias, has_bias = norm
    if k >= width:
        return splat(0.0)
    values = normalized(source, k, statistics, weight, bias, has_bias) if has_norm else load(source + k)
    return select(lane_numbers() < width - k, values, 0.0)


@inline
def _write_floats(target: Floats, low: Vec, high: Vec, offset: int, num_runs: int) -> None:
    store_private(target, low)
    store_private(target + LANES, high)


def _integer_writer(rounding: Callable[[Vec, Vec], tuple[Vec, Vec, Vec]]) -> Callable[..., None]:
    @inline
    def write(target: Floats, low: Vec, high: Vec, offset: int, num_runs: int) -> None:
        low, high, scale = rounding(low, high)
        store_bytes(target, integers(low))
        store_bytes(target + LANES // 4, integers(high))
        for run in range(num_runs):
            codes = low + high if num_runs == 1 else high if run else low
            first_term = ROUNDER - splat(lane_sum(codes)) * offset  # exact
            words = select(
                lane_numbers() == 0, scale, select(lane_numbers() == 1, first_term, negated_sum(codes, scale))
            )
            store_first(target + (STEPS + run * RUN_WORDS), words, RUN_WORDS)

    return write


stage_floats = _staging_kernel("stage_floats", GROUP, _write_floats)
stage_rounded = _staging_kernel("stage_rounded", GROUP_WORDS, _integer_writer(round_group))
stage_mixed = _staging_kernel("stage_mixed", GROUP_WORDS, _integer_writer(mix_and_round_group))
