"""The steps of a layer of routed experts. A *pair* is one row and one of the experts that it chose."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from ..kernels import experts
from ..kernels.activations import ACTIVATIONS, activate
from ..kernels.language.vectors import LANES
from ..kernels.routing import route
from . import ops
from .interface import Weights
from .steps import Array, BatchSize, Count, Step, Strided, by_row, every_row, round_up, row_stride
from .target import SortedPairs, Target, View

_SORTING_GROUPS = 16  # each counts all pairs, so more of them would only wait for each other


def route_step(op: ops.Route, view: View, weights: Weights) -> Step:
    routing, logits = op.routing, view(op.logits)
    bias, scales = (
        weights[param].data if param else np.full(round_up(logits.width, LANES), neutral, np.float32)
        for param, neutral in ((op.choice_bias, 0), (op.expert_scales, 1))
    )
    groups, is_sigmoid = routing.groups or ops.ExpertGroups(1, 1, 1), routing.scoring == "sigmoid"
    # Logits keep an order that rounding would lose, and serve wherever nothing is added to a softmax's scores.
    ranks_logits = not is_sigmoid and not op.choice_bias and groups.scored_by == 1
    weighing = (routing.renormalize, float(routing.eps if is_sigmoid else 0), float(routing.scale))
    settings = (routing.top_k, is_sigmoid, ranks_logits, *weighing, groups.count, groups.top_k, groups.scored_by)
    arguments = (logits, view(op.out), logits.width, bias, scales, *settings)
    return Step(route, arguments, logits.count, 16, scratch_floats=3 * (logits.width + LANES))


class ExpertsLowering:
    """Pairs are sorted by expert, so each expert is one ordinary product over its rows, and is read once a pass."""

    def __init__(self, op: ops.Experts, weights: Weights, max_rows: int, target: Target) -> None:
        self._op, self._weights, self._target = op, weights, target
        self._top_k = op.routes.width // 2
        self._max_pairs = max_pairs = max_rows * self._top_k
        self._size = op.down.shape[1]
        self._up_width = 2 * self._size if op.gated else self._size
        self._gate_up = target.expert_product(op, weights[op.gate_up], self._up_width, max_pairs)
        self._down = target.expert_product(op, weights[op.down], op.out.width, max_pairs)
        sizes = [
            max(self._gate_up.staging_floats, self._down.staging_floats),
            max_pairs * max(row_stride(self._up_width), row_stride(op.out.width)),  # each product's outputs in turn
            max_pairs * row_stride(self._size),
            *[max_pairs] * 3,
            3 * (op.num_experts + max_pairs // target.pairs_per_block),
            6,  # three counts of 64 bits
        ]
        *self._starts, self.workspace_floats = accumulate(round_up(size, LANES) for size in sizes)

    def steps(self, view: View, workspace: Array) -> Iterator[Step]:
        op, top_k, size, block_pairs = self._op, self._top_k, self._size, self._target.pairs_per_block
        staged, outputs, activated, *integers = (workspace[start:] for start in (0, *self._starts))
        pair_rows, pair_experts, places, blocks = (each.view(np.int32) for each in integers[:-1])
        counts, (x, routes, y) = integers[-1][:6].view(np.int64), map(view, (op.x, op.routes, op.out))
        num_pairs = Count.at(counts, lambda batch: x.count.expected(batch) * top_k)

        def num_blocks(batch: BatchSize) -> int:
            return min(op.num_experts, num_pairs.expected(batch)) + num_pairs.expected(batch) // block_pairs

        def by_pair(data: Array, width: int) -> Strided:
            return Strided(data, row_stride(width), width, num_pairs, self._max_pairs)

        first, second = (SortedPairs(num_pairs, blocks, Count.at(counts[index:], num_blocks)) for index in (1, 2))
        gate_up, hidden, down = by_pair(outputs, self._up_width), by_pair(activated, size), by_pair(outputs, y.width)
        arguments = (routes, x.count.cell, top_k, op.num_experts, pair_rows, pair_experts, places, blocks, block_pairs)
        sharing = (counts, self._gate_up.tasks_per_block, self._down.tasks_per_block)
        yield Step(
            experts.sort_pairs,
            (*arguments, *sharing),
            Count(1),
            scratch_floats=2 * op.num_experts,
            num_iterations=_SORTING_GROUPS,
        )
        yield from self._gate_up.steps(x, pair_rows, first, staged, gate_up)
        yield from self._add_bias(op.gate_up_bias, gate_up, pair_experts)
        halves = (gate_up, outputs[size:], gate_up.stride, hidden, size)
        if isinstance(op.activation, ops.ClampedSwiGLU):
            yield by_row(
                experts.clamped_swiglu, hidden, *halves, float(op.activation.alpha), float(op.activation.limit)
            )
        else:
            yield by_row(activate, hidden, *halves, ACTIVATIONS.index(op.activation), op.gated)
        yield from self._down.steps(hidden, every_row(self._max_pairs), second, staged, down)
        yield from self._add_bias(op.down_bias, down, pair_experts)
        yield by_row(experts.combine, y, down, routes, top_k, places, y, y.width)

    def _add_bias(self, bias: ops.Param | None, y: Strided, pair_experts: Array) -> Iterator[Step]:
        if bias:
            stride = bias.shape[0] // self._op.num_experts
            yield by_row(experts.add_expert_bias, y, y, y.width, pair_experts, self._weights[bias].data, stride)
