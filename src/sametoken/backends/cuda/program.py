"""A program: a graph's steps as kernel launches, with a grid for each size of batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...kernels import code_cache
from ...kernels.constants import LANES
from ...kernels.language.compiler import Kernel
from ...utils import progress
from ..steps import Array, BatchSize, Step, as_words, round_up
from .commands import Launch
from .device import Device, Function

_BAR_DELAY_SECONDS = 0.5
_GROUPS_PER_BLOCK = 8
_GROUPS_PER_MULTIPROCESSOR = 128  # as many as can be resident there
_MAX_BLOCKS_PER_MULTIPROCESSOR = 64  # more would only wait, so these take several tasks each
_MAX_SCRATCH_FLOATS = 1 << 24  # unless one block needs more


class Program:
    """Its kernels read their counts from memory and loop over their tasks, so any grid gives the same bits."""

    def __init__(self, device: Device, steps: Sequence[Step]) -> None:
        self._device, self._steps = device, steps  # the steps own the memory that the launches point to
        self._constants: dict[tuple[Any, bytes], Array] = {}
        self._resident_groups = device.num_multiprocessors * _GROUPS_PER_MULTIPROCESSOR
        most = max((_group_floats(step) for step in steps), default=0)
        num_floats = max(min(most * self._resident_groups, _MAX_SCRATCH_FLOATS), most * _GROUPS_PER_BLOCK)
        self._scratch = device.allocate(num_floats + LANES, np.float32)
        functions = _load_functions(device, steps)
        self._calls = [(functions[step.kernel, step.weights_type], self._words_of(step)) for step in steps]

    def launches(self, size: BatchSize) -> Iterator[Launch]:
        for step, (function, words) in zip(self._steps, self._calls, strict=True):
            if step.suits and not step.suits(size):
                continue
            num_items = max(step.count.expected(size), 1)
            if num_groups := step.kernel.num_groups:
                most = self._device.num_multiprocessors * _MAX_BLOCKS_PER_MULTIPROCESSOR
                num_blocks = min(-(-num_items // step.grain) * step.num_parts, most)
                yield Launch(function, (num_blocks, 1, 1), (LANES, num_groups, 1), 4 * step.scratch_floats, words)
            else:
                yield Launch(function, *self._grid_of_groups(step, num_items * step.num_parts), 0, words)

    def _grid_of_groups(self, step: Step, num_tasks: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The grid and the block. Lane groups that share a task lie along y, and the tasks along x and z."""
        num_groups = self._resident_groups
        if step.scratch_floats:
            num_groups = min(num_groups, len(self._scratch) // _group_floats(step))
        wanted = step.num_iterations if step.kernel.has_prange else 1
        wanted = round_up(wanted, _GROUPS_PER_BLOCK) if wanted > _GROUPS_PER_BLOCK else wanted
        num_shares = max(min(wanted, num_groups // num_tasks), 1)
        height = min(num_shares, _GROUPS_PER_BLOCK)
        depth, num_rows = min(_GROUPS_PER_BLOCK // height, num_tasks), num_shares // height
        num_columns = min(-(-num_tasks // depth), num_groups // (depth * height * num_rows))
        return (num_columns, num_rows, 1), (LANES, height, depth)

    def _words_of(self, step: Step) -> list[int]:
        """As `kernels.language.cuda.ptx.entry_module` takes them."""
        head = (step.count.cell, step.grain, step.num_parts, self._scratch, _group_floats(step))
        return as_words((*head, *step.arguments), self._address_of)

    def _address_of(self, array: Array) -> int:
        if isinstance(array, np.ndarray):
            if (key := (array.dtype, array.tobytes())) not in self._constants:
                self._constants[key] = self._device.upload(array)
            array = self._constants[key]
        return int(array.address)


def _load_functions(device: Device, steps: Sequence[Step]) -> dict[tuple[Kernel, Any], Function]:
    """Every kernel that some batch may need, so that none is compiled while requests wait."""
    variants = dict.fromkeys((step.kernel, step.weights_type) for step in steps)
    if not progress.is_terminal() and not all(kernel.has_cached_ptx(weights) for kernel, weights in variants):
        code_cache.say_once("sametoken: compiling kernels for the GPU. Later runs reuse them.")
    functions = {}
    with progress.progress_bar(len(variants), "Compiling kernels for the GPU", delay=_BAR_DELAY_SECONDS) as advance:
        for kernel, weights in variants:
            functions[kernel, weights] = device.load(*kernel.ptx(weights))
            advance(1)
    return functions


def _group_floats(step: Step) -> int:
    """The global memory that each lane group takes as its scratch."""
    return 0 if step.kernel.num_groups else round_up(step.scratch_floats, LANES)
