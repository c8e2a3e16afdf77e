"""`integer_matmul`'s product on the CPU's matrix multiply-accumulate (MMA) instruction: Intel's AMX or Arm's i8mm.

Order: that of `integer_matmul`. The instruction gives a run's dot product exactly, so the bits are the same.

A panel is taken a chunk of groups at a time. The chunk is unpacked once, and then multiplied by every row while a later
chunk is fetched. So this is for many rows, though it is right for any number.
"""

import functools

from ..constants import GROUP, PANEL
from ..language.compiler import Kernel
from ..language.cpu import amx, i8mm
from ..language.pointers import Floats, Ints, Longs
from ..layouts import Layout
from . import amx_matmul, i8mm_matmul
from .staging import INPUT_WORDS
from .walk import Method

_INSTRUCTIONS = i8mm_matmul if i8mm.IS_TARGETED else amx_matmul
SCRATCH_FLOATS: int = _INSTRUCTIONS.SCRATCH_FLOATS
_GROUPS_AHEAD = 16


def is_available() -> bool:
    """Whether this process may use a matrix instruction. For AMX, this asks the operating system's permission."""
    return i8mm.IS_TARGETED or (amx.IS_TARGETED and amx.request_permission())


@functools.cache
def mma_methods(kind: Layout) -> tuple[Method, ...]:
    """One method if the CPU has a matrix instruction, and otherwise none. It keeps to its own order."""
    return (Method(_kernel(kind), 4 * kind.num_words // kind.num_groups, tile_heights=()),) if is_available() else ()


def _kernel(kind: Layout) -> Kernel:
    group_words, chunk_groups = kind.num_words // kind.num_groups, _INSTRUCTIONS.CHUNK_GROUPS
    begin, unpack, multiply, end = _INSTRUCTIONS.chunk_product(kind)

    def matmul(
        start: int,
        stop: int,
        part: int,
        scratch: Ints,
        schedule: Longs,
        side: Longs,
        panel_bytes: int,
        staged: Floats,
        x_stride: int,
        weights: Ints,
        depth: int,
        width: int,
        part_width: int,
        y: Floats,
        stride: int,
    ) -> None:
        """The arguments are those of `walk.run_schedule`."""
        num_groups = depth // GROUP
        begin(scratch, stop - start)
        for column in range(part * part_width, min((part + 1) * part_width, width), PANEL):
            for first in range(0, num_groups, chunk_groups):
                chunk = weights + (column // PANEL * num_groups + first) * group_words
                count, ahead = min(chunk_groups, num_groups - first), chunk + _GROUPS_AHEAD * group_words
                x, out = staged + (first * x_stride + start * INPUT_WORDS), y + (start * stride + column)
                unpack(chunk, count, scratch)
                multiply(stop - start, x, x_stride, scratch, count, out, stride, first == 0, ahead)
        end()

    matmul.__name__ = f"{_INSTRUCTIONS.NAME}_matmul_{kind.name}"
    return Kernel(matmul)
