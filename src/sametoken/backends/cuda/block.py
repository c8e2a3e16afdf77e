"""A pass over one input of a fixed shape, and `BlockOps` to record it with. Such large launches need no graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from triton import cdiv

from ..interface import BlockOps, Heads, pages_for
from ..ragged import check_pages
from .cache import Bundles, PagedCache, Places
from .device import Device
from .kernels import rowwise
from .program import Count, Program, Rows
from .recorder import Recorder
from .weights import Weight

_BUNDLE = 64


class BlockPass:
    def __init__(
        self,
        device: Device,
        forward: Callable[[BlockOps, Rows], Rows],
        shape: tuple[int, int],
        cache: PagedCache | None,
        kv_dtype: torch.dtype,
    ) -> None:
        self._device, self._num_pages = device, cache.num_pages if cache else 0
        self._pages = device.empty([pages_for(shape[0]) if cache else 0], torch.int32)
        recorder = _BlockRecorder(device, shape, cache, self._pages, kv_dtype)
        self._input, self._result = recorder.input, forward(recorder, recorder.input)
        self.program = Program(device, recorder.launches, self._result)

    def __call__(self, values: NDArray[Any], pages: Sequence[int] = ()) -> NDArray[Any]:
        check_pages(pages, len(self._pages), self._num_pages)
        with self._device.active():
            if pages:
                self._device.send(np.array(pages, np.int32), self._pages)
            self._device.send(np.array(values, np.float32), self._input.data)
            self.program.launch(0)
            if self._result is self._input:  # the pass only stores, and there is nothing to wait for
                return np.array(values, np.float32)
            return self._device.fetch(self._result.data[: _height(self._result)])


class _BlockRecorder(Recorder):
    def __init__(
        self,
        device: Device,
        shape: tuple[int, int],
        cache: PagedCache | None,
        pages: torch.Tensor,
        kv_dtype: torch.dtype,
    ) -> None:
        super().__init__(device, shape[0])
        self._cache, self._pages = cache, pages
        self._count = functools.cache(lambda size: Count(device.send(np.array([size], np.int32)), lambda _: size))
        # All layers take turns in one.
        self._scratch_cache = functools.cache(lambda heads, size: PagedCache(device, 1, heads, size, kv_dtype))
        self.input = self._new(self._count(shape[0]), shape[1])
        self.input.buffer.data = device.empty(self.input.buffer.shape, torch.float32)

    def table(self, matrix: Weight) -> Rows:
        assert matrix.num_outputs <= self._max_rows
        return self._embed(self._integers(range(matrix.num_outputs)), self._count(matrix.num_outputs), matrix)

    def neighbours(self, x: Rows, stride: int) -> Rows:
        count = self._count(cdiv(_height(x), stride))
        return self._by_tile(rowwise.neighbours, count, 3 * x.width, x, _height(x), stride)

    def attend_all(self, queries: Rows, keys: Rows, values: Rows, heads: Heads, scale: float) -> Rows:
        length, y = _height(queries), self._new(queries.count, queries.width)
        cache = self._scratch_cache(heads, pages_for(length))
        places = self._in_order(length, self._integers(range(cache.num_pages)))
        starts = [*range(0, length * heads.group, _BUNDLE), length * heads.group]
        bundles = Bundles(self._integers(starts), self._count(len(starts) - 1), _BUNDLE)
        seeing_all = places._replace(indices=self._integers([length - 1] * length))
        self.launches += (
            cache.write(keys, values, 0, places),
            cache.attend(queries, y, 0, seeing_all, bundles, scale, None),
        )
        return y

    def store(self, keys: Rows, values: Rows, layer: int) -> None:
        assert self._cache
        self.launches.append(self._cache.write(keys, values, layer, self._in_order(_height(keys), self._pages)))

    def _in_order(self, length: int, pages: torch.Tensor) -> Places:
        return Places(self._integers(range(length)), self._integers([0] * length), pages)

    def _integers(self, values: Sequence[int]) -> torch.Tensor:
        return self._device.send(np.array(values, np.int32))


def _height(x: Rows) -> int:
    return x.count.bound(0)
