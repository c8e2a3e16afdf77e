"""The operations that models are written in. They say what is computed, and nothing about how or where."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .cache_spec import CacheSpec, Heads

Rows: TypeAlias = Literal["tokens", "logit_rows"] | int
"""A tensor's height: a row for each token of the batch, a row for each token that needs logits, or a fixed number."""

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "square", "log10"]
"""`log10` takes anything below 1e-10 as 1e-10."""


@dataclass(frozen=True)
class Param:
    """Stands for a vector, or a matrix of [outputs, inputs]. Its values are bound when a graph is compiled."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Buffer:
    """The float32 values that one op writes."""

    rows: Rows
    width: int


@dataclass(frozen=True)
class Tensor:
    """`width` columns of a buffer, from `offset` on."""

    buffer: Buffer
    offset: int
    width: int

    @classmethod
    def new(cls, rows: Rows, width: int) -> "Tensor":
        return cls(Buffer(rows, width), 0, width)

    @property
    def rows(self) -> Rows:
        return self.buffer.rows


@dataclass(frozen=True)
class Rope:
    """Rotates each head's first `len(frequencies)` pairs (i, i + len(frequencies)) by position times frequency."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the rotated pairs


class Op:
    """Each is a dataclass. Its field `out`, if it has one, is the tensor that it writes. It reads its other tensors."""

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor) and name != "out"}

    @property
    def output(self) -> Tensor | None:
        return getattr(self, "out", None)


@dataclass(frozen=True, eq=False)
class RowOp(Op):
    """A row of its output depends on the same row of its inputs, and on nothing else about the batch."""

    out: Tensor


@dataclass(frozen=True, eq=False)
class Linear(RowOp):
    x: Tensor
    weight: Param
    bias: Param | None


@dataclass(frozen=True, eq=False)
class Norm(RowOp):
    """RMS norm, or layer norm when `centered`. A weight narrower than the row is applied to each head."""

    x: Tensor
    weight: Param
    bias: Param | None
    eps: float
    centered: bool


@dataclass(frozen=True, eq=False)
class Activate(RowOp):
    """`activation(x)`, times `factor` if there is one."""

    x: Tensor
    activation: Activation
    factor: Tensor | None


@dataclass(frozen=True, eq=False)
class Add(RowOp):
    a: Tensor
    b: Tensor


@dataclass(frozen=True, eq=False)
class Scale(RowOp):
    x: Tensor
    factor: float


@dataclass(frozen=True, eq=False)
class ApplyRope(RowOp):
    x: Tensor
    angles: Tensor
    head_dim: int


@dataclass(frozen=True, eq=False)
class RopeAngles(Op):
    """For each token, the cosines and then the sines at its position."""

    out: Tensor
    rope: Rope


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Rows of a table: those that the batch's token ids or positions name, or all of them in order."""

    out: Tensor
    table: Param
    index: Literal["token_ids", "positions", "all"]


@dataclass(frozen=True, eq=False)
class WriteCache(Op):
    keys: Tensor
    values: Tensor
    spec: CacheSpec


@dataclass(frozen=True, eq=False)
class PagedAttention(Op):
    """Each query attends to what its sequence has in a layer's cache: causally, or to all of an encoder's output."""

    out: Tensor
    queries: Tensor
    spec: CacheSpec
    scale: float


@dataclass(frozen=True, eq=False)
class BidirectionalAttention(Op):
    """In a graph of a fixed height, every row attends to every row."""

    out: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    heads: Heads
    scale: float


@dataclass(frozen=True, eq=False)
class Im2col(Op):
    """The inputs of a convolution of width 3: every `stride`th row between the rows beside it. Zeros lie outside."""

    out: Tensor
    x: Tensor
    stride: int


@dataclass(frozen=True, eq=False)
class GatherLogitRows(Op):
    out: Tensor
    x: Tensor
