"""Lazy changes to a tensor's layout. They move whole rows, so a quantised matrix stays in its blocks."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...tensors import SharedRead, StoredTensor
from ..container import as_floats


def filled(value: float, *shape: int) -> StoredTensor:
    return StoredTensor(shape, "float32", lambda: np.full(shape, value, np.float32))


def reshaped(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """As floats, so not for a large matrix."""
    floats = as_floats(tensor)
    return StoredTensor(shape, floats.type_name, lambda: floats.read().reshape(shape))


def transposed(tensor: StoredTensor) -> StoredTensor:
    return StoredTensor(tensor.shape[::-1], tensor.type_name, lambda: tensor.read().T)


def regrouped(tensor: StoredTensor, groups: tuple[int, int, int]) -> StoredTensor:
    """Its rows lie as [a, b, c, rest] for these `groups`, and the result's as [a, c, b, rest]."""

    def read() -> NDArray[Any]:
        values = np.ascontiguousarray(tensor.read())
        swapped = values.view(np.uint8).reshape(*groups, -1).swapaxes(1, 2)
        return np.ascontiguousarray(swapped).reshape(-1).view(values.dtype).reshape(values.shape)

    return StoredTensor(tensor.shape, tensor.type_name, read)


def split(tensor: StoredTensor, sizes: Sequence[int], axis: int) -> list[StoredTensor]:
    whole, before = SharedRead(tensor, len(sizes)), (slice(None),) * axis
    return [
        StoredTensor(
            (*tensor.shape[:axis], stop - start, *tensor.shape[axis + 1 :]),
            tensor.type_name,
            partial(whole.take, (*before, slice(start, stop))),
        )
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
    ]


def unstacked(tensor: StoredTensor) -> list[StoredTensor]:
    whole = SharedRead(tensor, count := tensor.shape[0])
    return [StoredTensor(tensor.shape[1:], tensor.type_name, partial(whole.take, index)) for index in range(count)]
