"""Norms. One that is narrower than its input is applied to each head."""

from dataclasses import dataclass

from ...backends.graph import Tracer
from ...backends.ops import Tensor
from .module import Transform, Weight


@dataclass(frozen=True)
class Norm(Transform):
    name: str
    size: int
    eps: float


@dataclass(frozen=True)
class RMSNorm(Norm):
    weight_offset: float = 0.0  # added to the stored weight

    def own_weights(self) -> list[Weight]:
        return [Weight.stored_as(f"{self.name}.weight", self.size, offset=self.weight_offset)]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        (weight,) = self.own_weights()
        return graph.norm(x, weight, None, self.eps, centered=False)


@dataclass(frozen=True)
class UnweightedRMSNorm(RMSNorm):
    """Checkpoints hold nothing for it: its weight is `gain` throughout."""

    gain: float = 1.0

    def own_weights(self) -> list[Weight]:
        name = f"{self.name}.constant"
        return [Weight.stored_as(name, self.size, offset=self.gain, zero_parts=(name,))]


@dataclass(frozen=True)
class LayerNorm(Norm):
    def own_weights(self) -> list[Weight]:
        return [Weight.stored_as(f"{self.name}.{kind}", self.size) for kind in ("weight", "bias")]

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        weight, bias = self.own_weights()
        return graph.norm(x, weight, bias, self.eps, centered=True)
