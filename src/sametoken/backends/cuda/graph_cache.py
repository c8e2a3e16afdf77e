"""Records a CUDA graph for each chain of stages, and keeps those that were used last."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from .commands import Command
from .device import Device, Graph

_MAX_GRAPHS = 256
_USES_BEFORE_JOINING = 8  # recording costs several steps, so a chain of passes must recur to get a graph of its own

serial_numbers = itertools.count()
"""For the keys of stages, which must not keep a pass and its weights alive."""


class Stage(NamedTuple):
    key: Hashable  # the same for stages with the same commands
    commands: Callable[[], Iterable[Command]]
    starts_pass: bool = False


class GraphCache:
    def __init__(self, device: Device, opening: Callable[[], Iterable[Command]]) -> None:
        """The `opening` commands come before those of each stage."""
        self._device, self._opening = device, opening
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._num_uses: dict[Hashable, int] = {}

    def graphs_for(self, stages: list[Stage]) -> list[Graph]:
        """One, unless the stages are a chain of passes that is still new. Then there is one for each pass."""
        key = tuple(stage.key for stage in stages)
        cuts = [index for index, stage in enumerate(stages) if stage.starts_pass][1:]
        if cuts and key not in self._graphs and self._num_uses.get(key, 0) < _USES_BEFORE_JOINING:
            if len(self._num_uses) > _MAX_GRAPHS:
                self._num_uses.clear()
            self._num_uses[key] = self._num_uses.get(key, 0) + 1
            return [self._graph_of(stages[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(stages)])]
        self._num_uses.pop(key, None)
        return [self._graph_of(stages)]

    def _graph_of(self, stages: list[Stage]) -> Graph:
        if (key := tuple(stage.key for stage in stages)) not in self._graphs:
            opening = list(self._opening())
            self._graphs[key] = self._device.record(each for stage in stages for each in (*opening, *stage.commands()))
            if len(self._graphs) > _MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]
