"""A pass over one input of a fixed shape, and `BlockOps` to record it with."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interface import BlockOps, Heads, pages_for
from ..ragged import check_pages
from .buffers import Rows, place
from .cache import Bundles, PagedCache, Places
from .kernels import rowwise
from .kernels.attention import BUNDLE
from .memory import allocate
from .program import Count, Program
from .recorder import Recorder
from .team import Team
from .weights import PackedMatrix


class Block:
    def __init__(
        self, forward: Callable[[BlockOps, Rows], Rows], shape: tuple[int, int], cache: PagedCache | None, team: Team
    ) -> None:
        self._team, self._num_pages = team, cache.num_pages if cache else 0
        self._pages = np.zeros(pages_for(shape[0]) if cache else 0, np.int32)
        recorder = _BlockRecorder(shape, cache, self._pages, team.num_threads)
        self._input, self._result = recorder.input, forward(recorder, recorder.input)
        self._program = Program(place(recorder.steps, self._result))

    def __call__(self, values: NDArray[Any], pages: Sequence[int] = ()) -> NDArray[Any]:
        check_pages(pages, len(self._pages), self._num_pages)
        self._pages[:], self._input.as_array()[:] = pages, values
        self._team.run(self._program)
        return self._result.as_array().copy()


class _BlockRecorder(Recorder):
    def __init__(
        self, shape: tuple[int, int], cache: PagedCache | None, pages: NDArray[np.int32], num_threads: int
    ) -> None:
        super().__init__(shape[0], num_threads)
        self._cache, self._pages = cache, pages
        self._count = functools.cache(Count)  # tensors of one height share theirs
        self._scratch_cache = functools.cache(PagedCache)  # all layers take turns in one
        self.input = self._new(self._count(shape[0]), shape[1])
        self.input.buffer.data = allocate(self.input.buffer.num_floats, np.float32)

    def table(self, matrix: PackedMatrix) -> Rows:
        assert matrix.num_outputs <= self._max_rows
        return self._embed(np.arange(matrix.num_outputs, dtype=np.int32), self._count(matrix.num_outputs), matrix)

    def neighbours(self, x: Rows, stride: int) -> Rows:
        y = self._new(self._count(-(-x.count.value // stride)), 3 * x.width)
        self._by_row(rowwise.neighbours, y, x, y, x.width, x.count.value, stride)
        return y

    def attend_all(self, queries: Rows, keys: Rows, values: Rows, heads: Heads, scale: float) -> Rows:
        length, y = queries.count.value, self._like(queries)
        cache = self._scratch_cache(1, heads, pages_for(length), np.dtype(np.float32))
        places = _in_order(length, np.arange(cache.num_pages, dtype=np.int32))
        seeing_all = places._replace(indices=np.full(length, length - 1, np.int32))
        num_queries = length * heads.group
        starts = np.array([*range(0, num_queries, BUNDLE), num_queries], np.int32)
        self.steps += (
            cache.write_step(keys, values, 0, places),
            cache.attend_step(queries, y, 0, seeing_all, Bundles(starts, Count(len(starts) - 1)), scale, length),
        )
        return y

    def store(self, keys: Rows, values: Rows, layer: int) -> None:
        assert self._cache
        self.steps.append(self._cache.write_step(keys, values, layer, _in_order(keys.count.value, self._pages)))


def _in_order(length: int, pages: NDArray[np.int32]) -> Places:
    return Places(np.arange(length, dtype=np.int32), np.zeros(length, np.int32), pages)
