"""A copy that the CPU does within a product's task."""

from ..constants import LANES
from ..language.compiler import Kernel
from ..language.partial import store_first
from ..language.pointers import Floats
from ..language.sharing import prange
from ..language.vectors import load


@Kernel
def append_to_heads(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    x: Floats,
    x_stride: int,
    width: int,
    y: Floats,
    y_stride: int,
    num_outputs: int,
) -> None:
    """In `y`, each head's `width` columns of `x` follow its `num_outputs`."""
    for row in range(start, stop):
        target = y + (row * y_stride + head * (num_outputs + width) + num_outputs)
        for k in prange(0, width, LANES):
            store_first(target + k, load(x + (row * x_stride + head * width + k)), width - k)
