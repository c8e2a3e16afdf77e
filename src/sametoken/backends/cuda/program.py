"""A recorded pass: its launches, and the memory that its activations share."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from .device import Device

# The compiler must not choose, value by value, whether to fuse a product into a sum.
COMPILER_OPTIONS = {"enable_fp_fusion": False}


class Count(NamedTuple):
    """A number that the kernels read from memory, so that one graph serves batches of many sizes."""

    cell: torch.Tensor
    bound: Callable[[int], int]  # the most that it can be in a batch of this many rows


@dataclass(eq=False)
class Buffer:
    shape: tuple[int, int]
    read_as: set[torch.dtype] = field(default_factory=set)
    data: torch.Tensor = None  # set by `Program`


@dataclass(frozen=True, eq=False)
class Rows:
    """A [count, width] tensor in a buffer. As a kernel's argument it stands for a pointer and a stride."""

    buffer: Buffer
    count: Count
    width: int
    offset: int = 0

    @property
    def data(self) -> torch.Tensor:
        return self.buffer.data[:, self.offset : self.offset + self.width]


@dataclass(frozen=True, eq=False)
class Launch:
    """The grid has a program for each `step` of the count, times `num_parts`."""

    kernel: Any
    count: Count
    step: int
    num_parts: int
    arguments: Sequence[Any]
    constants: Mapping[str, Any] = field(default_factory=dict)
    reads_as: torch.dtype = torch.float32
    if_wider: Mapping[str, Any] = field(default_factory=dict)  # other constants, for an input that is not of that type


class Program:
    def __init__(self, device: Device, launches: Sequence[Launch], result: Rows) -> None:
        """A buffer that only 16-bit products read is stored in their type: the same bits, with half the traffic."""
        last_use: dict[Buffer, Launch | None] = {}
        for launch in launches:
            for buffer in _buffers(launch):
                if buffer in last_use:
                    buffer.read_as.add(launch.reads_as)
                last_use[buffer] = launch
        last_use[result.buffer] = None
        result.buffer.read_as.add(torch.float32)
        free: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for launch in launches:
            for buffer in _buffers(launch):
                if buffer.data is None:
                    kind = buffer.shape, next(iter(buffer.read_as)) if len(buffer.read_as) == 1 else torch.float32
                    buffer.data = free[kind].pop() if free[kind] else device.empty(*kind)
            for buffer in _buffers(launch):
                if last_use[buffer] is launch:
                    free[buffer.shape, buffer.data.dtype].append(buffer.data)
        self.launches = list(map(_resolved, launches))

    def launch(self, max_rows: int) -> None:
        for each in self.launches:
            grid = (-(-each.count.bound(max_rows) // each.step), each.num_parts)
            each.kernel[grid](*each.arguments, **each.constants, **COMPILER_OPTIONS)


def _buffers(launch: Launch) -> dict[Buffer, None]:
    return dict.fromkeys(value.buffer for value in launch.arguments if isinstance(value, Rows))


def _resolved(launch: Launch) -> Launch:
    parts = ((each.data, each.buffer.shape[1]) if isinstance(each, Rows) else (each,) for each in launch.arguments)
    arguments: list[Any] = [launch.count.cell, *(value for part in parts for value in part)]
    is_wider = launch.if_wider and arguments[1].dtype != launch.reads_as
    return replace(launch, arguments=arguments, constants={**launch.constants, **(launch.if_wider if is_wider else {})})
