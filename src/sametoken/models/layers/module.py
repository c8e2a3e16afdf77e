"""The base of all modules. A module is a frozen description: it holds no values and knows no backend."""

import abc
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.cache_spec import CacheSpec
from ...backends.graph import Tracer
from ...backends.ops import Param, Tensor
from ...loader.tensors import StoredTensor


@dataclass(frozen=True, kw_only=True)
class Weight(Param):
    """A matrix or vector, and the checkpoint's tensors that make it up.

    The loader transposes them, stacks them, takes the rows and the columns in their orders, and adds the offset.
    """

    parts: tuple[tuple[str, tuple[int, ...]], ...]  # each tensor's name, and its shape once transposed
    transposed: bool = False
    row_order: NDArray[np.intp] | None = field(default=None, compare=False)
    column_order: NDArray[np.intp] | None = field(default=None, compare=False)
    offset: float = 0.0
    min_bits: int | None = None  # the fewest that it may be quantised to; None if it may not be
    zero_parts: tuple[str, ...] = ()  # those that checkpoints leave out, because they are zero
    default: Callable[[], NDArray[Any]] | None = field(default=None, compare=False)  # if a checkpoint leaves it out

    @classmethod
    def stored_as(cls, name: str, *shape: int, **options: Any) -> "Weight":
        return cls(name, shape, parts=((name, shape),), **options)

    def bits_for(self, wanted: int | None) -> int | None:
        """What it is quantised to in a model of so many bits."""
        return max(wanted, self.min_bits) if wanted and self.min_bits else None

    @property
    def part_names(self) -> list[str]:
        return [name for name, _ in self.parts]

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1


@dataclass(frozen=True)
class Cost:
    """The work of one token. The engine's cost model starts from it, and then learns from timings."""

    weights: int = 0  # multiply-adds with weights, each of which a pass reads once
    per_key: int = 0  # multiply-adds for each key that the token attends to
    cached_values: int = 0  # what it leaves in the KV cache for later tokens to read
    routed_weights: int = 0  # those of `weights` that are in the experts which it chose
    expert_weights: int = 0  # in all experts

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, vars(self).values(), vars(other).values()))

    def weights_read(self, num_rows: Any) -> Any:
        """By a pass over so many rows, or over each of an array of counts, if rows choose their experts at random."""
        unchosen = (1 - self.routed_weights / (self.expert_weights or 1)) ** num_rows
        return self.weights - self.routed_weights + self.expert_weights * (1 - unchosen)


@dataclass(frozen=True)
class Module:
    """Its children are those of its fields that are modules or tuples of modules.

    Its class's name and its fields are part of the fingerprint, apart from any field that is at its default.
    """

    def own_weights(self) -> list[Weight]:
        return []

    def split_stacked(self, tensors: dict[str, StoredTensor]) -> None:
        """Replace any tensor that holds several parts of its weights with those parts."""

    def cache_spec(self) -> CacheSpec | None:
        return None

    def cost(self) -> Cost:
        return sum((child.cost() for child in self.children()), Cost())

    def children(self) -> Iterator["Module"]:
        for value in (getattr(self, each.name) for each in fields(self)):
            yield from (child for child in (value if type(value) is tuple else (value,)) if isinstance(child, Module))

    def modules(self) -> Iterator["Module"]:
        """Itself and all below it, in the order of their fields."""
        yield self
        for child in self.children():
            yield from child.modules()

    def weights(self) -> list[Weight]:
        """Each once, although modules may share one."""
        return list(dict.fromkeys(weight for module in self.modules() for weight in module.own_weights()))


@dataclass(frozen=True)
class Transform(Module, abc.ABC):
    """A module from one tensor to another."""

    @abc.abstractmethod
    def forward(self, graph: Tracer, x: Tensor) -> Tensor: ...


def apply_optional(module: Transform | None, graph: Tracer, x: Tensor) -> Tensor:
    return module.forward(graph, x) if module else x
