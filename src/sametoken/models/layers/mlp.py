"""Feed-forward parts."""

from dataclasses import dataclass

from ...backends.graph import Tracer
from ...backends.ops import Activation, Tensor
from .linear import Linear
from .module import Transform


@dataclass(frozen=True, kw_only=True)
class MLP(Transform):
    up_proj: Linear  # when it is gated: the gate, and then what the gate multiplies
    down_proj: Linear
    activation: Activation
    gated: bool = False

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        hidden, factor = self.up_proj.forward(graph, x), None
        if self.gated:
            hidden, factor = graph.split(hidden, [self.down_proj.in_features] * 2)
        return self.down_proj.forward(graph, graph.activate(hidden, self.activation, factor))
