"""Modules that combine others, and the small steps that go between them."""

from dataclasses import dataclass

import numpy as np

from ...backends.graph import Tracer
from ...backends.ops import Tensor
from .linear import Linear
from .module import Transform, Weight


@dataclass(frozen=True)
class Sequential(Transform):
    steps: tuple[Transform, ...]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step.forward(graph, x)
        return x


@dataclass(frozen=True)
class Sum(Transform):
    """Both read the same input, as routed experts and a shared one do."""

    first: Transform
    second: Transform

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.add(self.first.forward(graph, x), self.second.forward(graph, x))


@dataclass(frozen=True)
class Gated(Transform):
    """A module's output times the sigmoid of one number, which `gate` computes from the same input."""

    module: Transform
    gate: Linear

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.multiply(self.module.forward(graph, x), graph.activate(self.gate.forward(graph, x), "sigmoid"))


@dataclass(frozen=True)
class Scale(Transform):
    factor: float

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.scale(x, self.factor)


@dataclass(frozen=True)
class SoftCap(Transform):
    """`cap * tanh(x / cap)`."""

    cap: float

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.scale(graph.activate(graph.scale(x, 1 / self.cap), "tanh"), self.cap)


@dataclass(frozen=True)
class Gain(Transform):
    """Multiplies by a stored vector. Each of its `size` values covers `repeats` columns."""

    tensor_name: str
    size: int
    repeats: int = 1

    def own_weights(self) -> list[Weight]:
        name, order = self.tensor_name, np.repeat(np.arange(self.size), self.repeats)
        return [Weight(name, order.shape, parts=((name, (self.size,)),), row_order=order)]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.multiply(x, *self.own_weights())


@dataclass(frozen=True)
class Bias(Transform):
    """Adds a vector that is stored as one row, and is zero if a checkpoint leaves it out."""

    tensor_name: str
    size: int

    def own_weights(self) -> list[Weight]:
        name, shape = self.tensor_name, (1, self.size)
        return [Weight(name, (self.size,), parts=((name, shape),), default=lambda: np.zeros(shape, np.float32))]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.add(x, *self.own_weights())
