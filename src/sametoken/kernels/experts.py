"""What surrounds the products of routed experts. A *pair* is one row and one of the experts that it chose.

Order: a row's output is one chain of fused multiply-adds over its experts, in ascending id. The products are the
ordinary ones, whose rows do not depend on each other.
"""

from .functions import clamp, sigmoid
from .language.compiler import Kernel
from .language.loops import unrolled_by
from .language.pointers import Floats, Ints, Longs
from .language.primitive import inline
from .language.sharing import (
    group_share,
    increment,
    lane_share,
    prange,
    quotient,
    shared_range,
    shared_run,
    store_scalar,
    sum_of_earlier_lanes,
    sync_lanes,
)
from .language.vectors import LANES, fma, load, select, splat, store_private


@inline
def _count_choices(routes: Floats, stride: int, start: int, stop: int, top_k: int, counts: Ints) -> None:
    for row in shared_range(lane_share(), start, stop, 1):
        for choice in range(top_k):
            increment(counts + int(routes[row * stride + choice]))


@inline
def _num_runs(count: int, block_pairs: int) -> int:
    return quotient(count + block_pairs - 1, max(block_pairs, 1)) if count > block_pairs else min(count, 1)


@inline
def _write_blocks(blocks: Ints, expert: int, first_pair: int, count: int, num_runs: int) -> None:
    """The runs are as even as can be."""
    start = first_pair
    for run in range(num_runs):
        stop = first_pair + (count if run + 1 == num_runs else (run + 1) * count // num_runs)
        store_scalar(blocks + 3 * run, expert)
        store_scalar(blocks + (3 * run + 1), start)
        store_scalar(blocks + (3 * run + 2), stop)
        start = stop


@Kernel
def sort_pairs(
    start: int,
    stop: int,
    part: int,
    cursors: Ints,
    routes: Floats,
    stride: int,
    num_rows: Longs,
    top_k: int,
    num_experts: int,
    pair_rows: Ints,
    pair_experts: Ints,
    places: Ints,
    blocks: Ints,
    block_pairs: int,
    counts: Longs,
    first_parts: int,
    second_parts: int,
) -> None:
    """One task. `places` gets the sorted place of each row's choices, and `blocks` each expert with a run of its pairs.

    `counts` gets the number of pairs, and that of each product's tasks.

    It is a counting sort. Each lane group counts all rows, and then places a run of them, whose choices are distinct.
    """
    (group, _), (start_row, stop_row) = group_share(), shared_run(group_share(), num_rows[0])
    if group and start_row == stop_row:
        return
    earlier = cursors + num_experts  # the counts of the rows before this group's, while `cursors` has the others'
    for index in shared_range(lane_share(), 0, 2 * num_experts, 1):
        store_scalar(cursors + index, 0)
    sync_lanes()
    _count_choices(routes, stride, 0, start_row, top_k, earlier)
    _count_choices(routes, stride, start_row, num_rows[0], top_k, cursors)
    sync_lanes()
    (low, high), num_pairs, num_blocks = shared_run(lane_share(), num_experts), 0, 0
    for expert in unrolled_by(4, range(low, high)):
        count = earlier[expert] + cursors[expert]
        num_pairs, num_blocks = num_pairs + count, num_blocks + _num_runs(count, block_pairs)
    num_pairs, num_blocks = sum_of_earlier_lanes(num_pairs), sum_of_earlier_lanes(num_blocks)
    for expert in range(low, high):
        count = earlier[expert] + cursors[expert]
        if count:
            store_scalar(cursors + expert, num_pairs + earlier[expert])
            num_runs = _num_runs(count, block_pairs)
            if not group:
                _write_blocks(blocks + 3 * num_blocks, expert, num_pairs, count, num_runs)
            num_pairs, num_blocks = num_pairs + count, num_blocks + num_runs
    if not group and low < high == num_experts:
        store_scalar(counts, num_pairs)
        store_scalar(counts + 1, num_blocks * first_parts)
        store_scalar(counts + 2, num_blocks * second_parts)
    for row in range(start_row, stop_row):
        sync_lanes()
        for choice in shared_range(lane_share(), 0, top_k, 1):
            expert = int(routes[row * stride + choice])
            place = cursors[expert]
            store_scalar(places + (row * top_k + choice), place)
            store_scalar(pair_rows + place, row)
            store_scalar(pair_experts + place, expert)
            store_scalar(cursors + expert, place + 1)


@Kernel
def add_expert_bias(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    y: Floats,
    stride: int,
    width: int,
    pair_experts: Ints,
    bias: Floats,
    bias_stride: int,
) -> None:
    for pair in range(start, stop):
        row, own_bias = y + pair * stride, bias + pair_experts[pair] * bias_stride
        for k in prange(0, width, LANES):
            store_private(row + k, load(row + k) + load(own_bias + k))


@Kernel
def clamped_swiglu(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    gates: Floats,
    gates_stride: int,
    x: Floats,
    x_stride: int,
    y: Floats,
    y_stride: int,
    width: int,
    alpha: float,
    limit: float,
) -> None:
    for pair in range(start, stop):
        for k in prange(0, width, LANES):
            gate, up = load(gates + (pair * gates_stride + k)), load(x + (pair * x_stride + k))
            gate, up = select(gate > limit, limit, gate), clamp(up, splat(-limit), splat(limit))
            store_private(y + (pair * y_stride + k), gate * sigmoid(gate * alpha) * (up + 1.0))


@Kernel
def combine(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    routes: Floats,
    routes_stride: int,
    top_k: int,
    places: Ints,
    y: Floats,
    y_stride: int,
    width: int,
) -> None:
    for row in range(start, stop):
        weights, own = routes + (row * routes_stride + top_k), places + row * top_k
        for k in prange(0, width, LANES):
            total = splat(0.0)
            for choice in unrolled_by(4, range(top_k)):
                total = fma(load(x + (own[choice] * x_stride + k)), weights[choice], total)
            store_private(y + (row * y_stride + k), total)
