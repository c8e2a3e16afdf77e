"""The slots that hold recurrent layers' states, and the steps that scan through them.

A slot is every layer's state, and then the log as [entry][layer][input]. A snapshot never touches its log, nor does a
sequence without drafts, so that part costs no memory then.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..kernels import scans
from ..kernels.language.vectors import LANES
from . import ops
from .batch import ScanPlan
from .cache_spec import MAX_LOGGED_TOKENS, ConvStateSpec, StateSpec
from .interface import Weights
from .steps import Array, Count, Step, round_up
from .target import Target, View

_LOGGED_ROWS_PER_TASK = 4


def slot_bytes(specs: Sequence[StateSpec]) -> int:
    return 4 * sum(_state_floats(spec) + MAX_LOGGED_TOKENS * sum(_logged_floats(spec)) for spec in specs)


class States:
    def __init__(self, target: Target, specs: Sequence[StateSpec], num_slots: int) -> None:
        *starts, log_start = accumulate(map(_state_floats, specs), initial=0)
        *log_starts, log_end = accumulate((sum(_logged_floats(spec)) for spec in specs), initial=log_start)
        self._starts, self._log_starts = (
            dict(zip(specs, starts, strict=True)),
            dict(zip(specs, log_starts, strict=True)),
        )
        self._slot_stride, self._entry_stride = slot_bytes(specs) // 4, log_end - log_start
        self._state_floats = log_start
        self._data = target.allocate(num_slots * self._slot_stride + scans.VALUE_BLOCK, np.float32)

    def view(self, slot: int) -> Array:
        return self._data[slot * self._slot_stride :][: self._state_floats].view(np.uint8)

    def steps(self, op: ops.Scan, view: View, weights: Weights, plan: ScanPlan) -> Iterator[Step]:
        """The scan, and then the logging of its draft tokens' inputs over those that it has replayed."""
        rest: tuple[Any, ...]
        if isinstance(op, ops.CausalConv):
            kernel, logged, num_channels, num_kept = scans.causal_conv, [op.x], op.x.width, op.spec.kernel_size - 1
            bias = weights[op.bias].data if op.bias else np.zeros(num_channels + LANES, np.float32)
            rest = (view(op.out), weights[op.weight].data, bias, num_channels, num_kept)
            num_parts, scratch_floats = -(-num_channels // scans.CHANNELS_PER_TASK), scans.CHANNELS_PER_TASK * num_kept
            num_iterations = -(-min(num_channels, scans.CHANNELS_PER_TASK) // LANES)
        else:
            assert isinstance(op, ops.LinearAttention)
            kernel, logged, spec = scans.linear_attention, [op.keys, op.values, op.decays, op.rates], op.spec
            heads_per_key = 1 if op.tiled else spec.num_heads // spec.num_key_heads
            shape = (heads_per_key, spec.num_key_heads, spec.key_dim, spec.value_dim)
            rest = (view(op.queries), view(op.out), *shape, op.delta_rule)
            num_parts, scratch_floats = spec.num_heads, spec.key_dim * scans.VALUE_BLOCK
            num_iterations = -(-spec.value_dim // scans.VALUE_BLOCK)
        log_starts = accumulate(_logged_floats(op.spec)[:-1], initial=self._log_starts[op.spec])
        inputs = [(view(x), self._data[start:]) for x, start in zip(logged, log_starts, strict=True)]
        slots = (self._data[self._starts[op.spec] :], self._slot_stride, self._entry_stride)
        arguments = (plan.spans, plan.steps, *slots, *(each for pair in inputs for each in pair), *rest)
        num_spans = Count.at(plan.num_spans, lambda batch: batch.num_sequences)
        yield Step(kernel, arguments, num_spans, 1, num_parts, scratch_floats, num_iterations=num_iterations)
        num_logged = Count.at(
            plan.num_logged, lambda batch: min(batch.num_rows, batch.num_sequences * MAX_LOGGED_TOKENS)
        )
        for x, log in inputs:
            arguments = (plan.logged, x, x.width, log, self._entry_stride, self._slot_stride)
            yield Step(
                scans.write_log, arguments, num_logged, _LOGGED_ROWS_PER_TASK, num_iterations=-(-x.width // LANES)
            )


def _state_floats(spec: StateSpec) -> int:
    if isinstance(spec, ConvStateSpec):
        return round_up(spec.num_channels, LANES) * (spec.kernel_size - 1)
    return spec.num_heads * spec.key_dim * round_up(spec.value_dim, scans.VALUE_BLOCK)


def _logged_floats(spec: StateSpec) -> list[int]:
    """Of each input that the state depends on."""
    widths = [spec.num_channels] if isinstance(spec, ConvStateSpec) else [*spec.qkv_sizes[1:], *[spec.num_heads] * 2]
    return [round_up(width, LANES) for width in widths]
