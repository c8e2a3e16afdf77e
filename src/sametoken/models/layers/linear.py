"""Matrices: projections, embeddings and convolutions. A name is that of a module in the checkpoint."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...backends.graph import Tracer
from ...backends.ops import Tensor
from .module import Cost, Module, Transform, Weight

_MIN_TABLE_BITS = 8  # an embedding or an output head loses too much at 4


@dataclass(frozen=True)
class Linear(Transform):
    """One matrix product. Several stored projections of one input are stacked into it, so the input is read once."""

    out_features: Mapping[str, int]  # by the name of each stored projection, in order
    in_features: int
    _: KW_ONLY
    bias: bool = False
    unbiased: tuple[str, ...] = ()  # the projections that have no bias although the others do
    transposed: bool = False  # stored as [inputs, outputs]
    row_order: NDArray[np.intp] | None = field(default=None, compare=False)  # the stored outputs to take
    min_bits: int | None = 4

    @classmethod
    def head(cls, name: str, vocab_size: int, in_features: int, *, bias: bool = False) -> "Linear":
        return cls({name: vocab_size}, in_features, bias=bias, min_bits=_MIN_TABLE_BITS)

    @classmethod
    def exact(cls, out_features: Mapping[str, int], in_features: int, *, bias: bool = False) -> "Linear":
        """One that is never quantised, because it is small and much hangs on it, as on a router."""
        return cls(out_features, in_features, bias=bias, min_bits=None)

    def first(self, count: int) -> "Linear":
        """With only so many of its projections."""
        kept = dict(list(self.out_features.items())[:count])
        return replace(self, out_features=kept, unbiased=tuple(name for name in self.unbiased if name in kept))

    def after(self, count: int) -> "Linear":
        """Without so many of its projections."""
        return replace(self, out_features=dict(list(self.out_features.items())[count:]))

    @functools.cached_property
    def weight(self) -> Weight:
        parts = tuple((f"{name}.weight", (size, self.in_features)) for name, size in self.out_features.items())
        shape = (sum(self.out_features.values()), self.in_features)
        return Weight(
            parts[0][0],
            shape,
            parts=parts,
            transposed=self.transposed,
            row_order=self.row_order,
            min_bits=self.min_bits,
        )

    def own_weights(self) -> list[Weight]:
        if not self.bias:
            return [self.weight]
        parts = tuple((f"{name}.bias", (size,)) for name, size in self.out_features.items())
        zeros = tuple(f"{name}.bias" for name in self.unbiased)
        bias = Weight(parts[0][0], self.weight.shape[:1], parts=parts, row_order=self.row_order, zero_parts=zeros)
        return [self.weight, bias]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.linear(x, *self.own_weights())

    def cost(self) -> Cost:
        return Cost(weights=self.weight.shape[0] * self.in_features)


@dataclass(frozen=True)
class Embedding(Module):
    """A table with a row for each token id, or for each position. Only the former may be quantised."""

    name: str
    num_embeddings: int
    embedding_dim: int
    _: KW_ONLY
    index: Literal["token_ids", "positions", "all"] = "token_ids"  # "all": an encoder's rows, in order
    num_unused: int = 0  # stored rows before the first that is used
    default: Callable[[], NDArray[Any]] | None = field(default=None, compare=False)  # as in `Weight`

    @property
    def weight(self) -> Weight:
        name, num_stored = f"{self.name}.weight", self.num_unused + self.num_embeddings
        return Weight(
            name,
            (self.num_embeddings, self.embedding_dim),
            parts=((name, (num_stored, self.embedding_dim)),),
            row_order=np.arange(self.num_unused, num_stored) if self.num_unused else None,
            min_bits=_MIN_TABLE_BITS if self.index == "token_ids" else None,
            default=self.default,
        )

    def own_weights(self) -> list[Weight]:
        return [self.weight]

    def forward(self, graph: Tracer) -> Tensor:
        return graph.embed(self.weight, self.index)


@dataclass(frozen=True)
class Conv1d(Transform):
    """A convolution of width 3 along the rows, with zeros beyond both ends."""

    name: str
    in_channels: int
    out_channels: int
    stride: int = 1

    def own_weights(self) -> list[Weight]:
        name, stored_shape = f"{self.name}.weight", (self.out_channels, self.in_channels, 3)
        matrix = Weight(name, (self.out_channels, 3 * self.in_channels), parts=((name, stored_shape),))
        return [matrix, Weight.stored_as(f"{self.name}.bias", self.out_channels)]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.linear(graph.im2col(x, self.stride), *self.own_weights())

    def cost(self) -> Cost:
        return Cost(weights=3 * self.in_channels * self.out_channels)
