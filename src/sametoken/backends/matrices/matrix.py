"""What the backend asks of a matrix, whatever the type of its weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...kernels import embedding
from ...kernels.constants import GROUP, PANEL
from ...kernels.cpu.matmul import STAGED
from ...kernels.cpu.walk import Method, Staged
from ...kernels.language.compiler import Kernel
from ...kernels.readers import Decoder, PairReader
from ..cpu.memory import Arena
from ..cpu.thread_pool import ThreadPool
from ..steps import Array, Count, Step

SAMPLE_PANELS = 16


class Staging(NamedTuple):
    """How the inputs of a product are laid out for its kernels."""

    kernel: Kernel
    options: tuple[Any, ...] = ()  # its last arguments
    layout: Staged = STAGED


class Multiplier(NamedTuple):
    """What `kernels.walk` needs for a product. All matrices of one `type_name` have the same methods."""

    type_name: str
    methods: tuple[Method, ...]  # the first suits any number of rows
    depth: int  # the inputs, with any that pad them
    is_integer: bool = False
    side: NDArray[Any] | int = 0


class Reading(NamedTuple):
    """How a matrix is read, whatever the device and the schedule."""

    reader: PairReader | Decoder
    side: NDArray[np.int32] | int = 0
    is_mixed: bool = False  # whether each group was mixed, as `kernels.rounding` describes


class Matrix(Protocol):
    """Weights of one type in the layout of its kernels, in panels of 32 outputs."""

    is_exact: bool  # whether `unpack` gives the values that were packed
    data: Array  # whose first axis is the panels
    num_inputs: int

    @classmethod
    def pack(
        cls, parts: Sequence[NDArray[Any]], bits: int | None, pool: ThreadPool, arena: Arena, replacing: "Matrix | None"
    ) -> "Matrix":
        """Stacks the parts along their outputs. It may take the memory of the matrix that it replaces."""

    def unpack(self, panels: slice, pool: ThreadPool) -> NDArray[Any]:
        """A copy of these panels' rows, with any that pad the last."""

    def reading(self) -> Reading: ...

    def staging(self) -> Staging: ...

    def multiplier(self) -> Multiplier: ...

    def lookup_step(self, ids: NDArray[np.int32], count: Count, *target: Any) -> Step:
        """Writes the rows that `ids` names as floats, for an embedding."""
        (reader, side, _), depth = self.reading(), self.num_inputs
        arguments = (side, self.data.strides[0], depth, *target)
        if isinstance(reader, PairReader):
            table = self.data.view(reader.dtype)
            return Step(embedding.embed_widened(reader), (ids, table, *arguments), count, num_iterations=-(-depth // 2))
        kernel = embedding.embed_decoded(reader)
        return Step(
            kernel,
            (ids, self.data, *arguments),
            count,
            scratch_floats=embedding.SCRATCH_FLOATS,
            num_iterations=depth // GROUP,
        )

    def sample(self, num_inputs: int, pool: ThreadPool) -> "Matrix":
        """A few panels of this type, filled with its first weights, for the tuner to time."""
        shape = (SAMPLE_PANELS, self.data.shape[1] * num_inputs // self.multiplier().depth, *self.data.shape[2:])
        return replace(self, data=np.resize(self.data[:SAMPLE_PANELS], shape), num_inputs=num_inputs)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Stack:
    """A loaded weight: a matrix for each run of parts of one type.

    On the CPU their products must run in order, since each spills into the outputs of the next.
    """

    matrices: tuple[Matrix, ...]
    outputs: tuple[range, ...]  # of each

    @property
    def is_exact(self) -> bool:
        return all(matrix.is_exact for matrix in self.matrices)

    def giving(self, width: int) -> list[tuple[Matrix, range]]:
        """The matrices that give its first `width` outputs, each with those that it gives."""
        return [
            (matrix, range(outputs.start, min(outputs.stop, width)))
            for matrix, outputs in zip(self.matrices, self.outputs, strict=True)
            if outputs.start < width
        ]

    def slices(self, num_rows: int, pool: ThreadPool) -> Iterator[NDArray[Any]]:
        for matrix, outputs in zip(self.matrices, self.outputs, strict=True):
            for first in range(0, len(outputs), num_rows):
                yield matrix.unpack(slice(first // PANEL, (first + num_rows) // PANEL), pool)[: len(outputs) - first]
