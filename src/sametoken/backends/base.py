"""What a backend does in the same way on either device."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cache_spec import CacheGroup, StateSpec
from .matrices.matrix import Stack
from .matrices.weights import PaddedVector
from .pages import Pages, page_bytes
from .states import States, slot_bytes
from .steps import Array
from .target import Target

_ALL_ROWS = 1 << 40


class BaseBackend(abc.ABC):
    def __init__(self, target: Target, kv_dtype: str) -> None:
        self._target, self._kv_dtype = target, np.dtype(kv_dtype)

    @abc.abstractmethod
    def read_slices(self, weight: Stack | PaddedVector, num_rows: int) -> Iterator[NDArray[Any]]: ...

    def read_weight(self, weight: Stack | PaddedVector) -> NDArray[Any]:
        (values,) = self.read_slices(weight, _ALL_ROWS)
        return values

    def is_exact(self, weight: Stack | PaddedVector) -> bool:
        return weight.is_exact

    def page_bytes(self, group: CacheGroup) -> int:
        return page_bytes(group, self._kv_dtype)

    def allocate_pages(self, group: CacheGroup, num_pages: int) -> Pages:
        return Pages(self._target, group, num_pages, self._kv_dtype)

    def copy_page(self, pages: Pages, source: int, target: int) -> None:
        pages.copy(source, target)

    def view_page(self, pages: Pages, page: int) -> Array:
        return pages.view(page)

    def view_state(self, states: States, slot: int) -> Array:
        return states.view(slot)

    def allocate_rows(self, num_rows: int, width: int) -> Array:
        return self._target.allocate(num_rows * width, np.float32).reshape(num_rows, width)

    def view_rows(self, table: Array, rows: range) -> Array:
        return table[rows.start : rows.stop].reshape(-1).view(np.uint8)

    def slot_bytes(self, specs: Sequence[StateSpec]) -> int:
        return slot_bytes(specs)

    def allocate_states(self, specs: Sequence[StateSpec], num_slots: int) -> States:
        return States(self._target, specs, num_slots)
