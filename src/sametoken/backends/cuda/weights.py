"""Moves packed weights to a GPU and back. They keep their classes and their layout, with a `DeviceArray` as `data`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from ...kernels.constants import GROUP, LANES, PANEL
from ...kernels.cuda.integer_matmul import MAX_GROUPS_PAST_END
from ..cpu.thread_pool import ThreadPool
from ..matrices.matrix import Stack
from ..matrices.weights import PaddedVector
from ..steps import Array
from .device import Device

_MATRIX_SLACK = MAX_GROUPS_PAST_END * PANEL * (GROUP + 4)  # the largest group has bytes and a word of factors


def upload_stack(device: Device, stack: Stack, replacing: Stack | None = None) -> Stack:
    old = replacing.matrices[0].data if replacing and len(stack.matrices) == 1 else None
    matrices = (replace(each, data=_upload(device, each.data, old, _MATRIX_SLACK)) for each in stack.matrices)  # type: ignore[type-var]
    return Stack(tuple(matrices), stack.outputs)


def upload_vector(device: Device, vector: PaddedVector, replacing: PaddedVector | None = None) -> PaddedVector:
    return replace(vector, data=_upload(device, vector.data, replacing.data if replacing else None, 4 * LANES))


def download_slices(
    device: Device, weight: Stack | PaddedVector, num_rows: int, pool: ThreadPool
) -> Iterator[NDArray[Any]]:
    """As the weight's own `slices`, with one slice on the host at a time."""
    if isinstance(weight, PaddedVector):
        yield device.download(weight.data[: weight.width])
        return
    for matrix, outputs in zip(weight.matrices, weight.outputs, strict=True):
        for first in range(0, len(outputs), num_rows):
            panels = device.download(matrix.data[first // PANEL : (first + num_rows) // PANEL])
            yield replace(matrix, data=panels).unpack(slice(None), pool)[: len(outputs) - first]  # type: ignore[type-var]


def _upload(device: Device, values: NDArray[Any], old: Array | None, slack_bytes: int) -> Array:
    """Kernels may read so many bytes past the end."""
    if old is None or (old.shape, old.dtype) != (values.shape, values.dtype):
        slack = slack_bytes // values.itemsize
        old = device.allocate(values.size + slack, values.dtype)[: values.size].reshape(values.shape)
    return device.upload(values, old)
