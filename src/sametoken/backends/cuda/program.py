"""A program: kernel launches written down once, to be run many times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

# The compiler must not choose, value by value, whether to fuse a product into a sum.
COMPILER_OPTIONS = {"enable_fp_fusion": False}


class Count(NamedTuple):
    """A number that the kernels read from memory, so that one CUDA graph serves batches of many sizes."""

    cell: torch.Tensor
    bound: Callable[[int], int]  # the most that it can be in a batch of this many rows


@dataclass(frozen=True, eq=False)
class Strided:
    """A [count, width] tensor in memory. As a kernel's argument it stands for a pointer and a stride."""

    data: torch.Tensor
    stride: int
    count: Count


@dataclass(frozen=True, eq=False)
class Launch:
    """The grid has a program for each `step` of the count, times `num_parts`. The count is the first argument."""

    kernel: Any
    count: Count
    step: int
    num_parts: int
    arguments: Sequence[Any]
    constants: Mapping[str, Any] = field(default_factory=dict)


def run(launches: Sequence[Launch], max_rows: int) -> None:
    for launch in launches:
        arguments = [launch.count.cell]
        for value in launch.arguments:
            arguments += (value.data, value.stride) if isinstance(value, Strided) else (value,)
        grid = (-(-launch.count.bound(max_rows) // launch.step), launch.num_parts)
        launch.kernel[grid](*arguments, **launch.constants, **COMPILER_OPTIONS)
