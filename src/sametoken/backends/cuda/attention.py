"""The steps of attention on a GPU."""

from collections.abc import Iterator

from ..cache_spec import Heads
from ..steps import Array, Step
from ..target import Attention
from .device import Device

QUERY_TILE = 16


def workspace_floats(heads: Heads, max_rows: int, length: int, device: Device) -> int:
    raise NotImplementedError


def steps(operands: Attention, workspace: Array | None, device: Device) -> Iterator[Step]:
    raise NotImplementedError
