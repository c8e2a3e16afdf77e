"""What a model reads besides its token embeddings."""

from dataclasses import dataclass

from ...backends.graph import Tracer
from ...backends.ops import Activation, Tensor
from .linear import Embedding, Linear
from .module import Transform

_PER_LAYER_INPUTS = "per_layer_inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Transform):
    """Gives each layer a small input of its own, from a second table and from `x`, which passes through unchanged."""

    table: Embedding
    table_scale: float
    projection: Transform

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        both = graph.add(self.projection.forward(graph, x), graph.scale(self.table.forward(graph), self.table_scale))
        graph.shared[_PER_LAYER_INPUTS] = graph.scale(both, 0.5**0.5)
        return x


@dataclass(frozen=True, kw_only=True)
class PerLayerInput(Transform):
    """Adds one layer's share of the `PerLayerEmbedding` to the residual stream, which gates it."""

    index: int
    gate_proj: Linear
    activation: Activation
    projection: Transform

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        gate, inputs = self.gate_proj.forward(graph, x), graph.shared[_PER_LAYER_INPUTS]
        own = graph.split(inputs, [gate.width] * (inputs.width // gate.width))[self.index]
        return graph.add(x, self.projection.forward(graph, graph.activate(gate, self.activation, own)))


@dataclass(frozen=True, kw_only=True)
class HiddenStateInput(Transform):
    """Makes a model a draft head: it joins each token's embedding to the hidden state that it was sampled from."""

    hidden_size: int
    embedding_norm: Transform
    hidden_norm: Transform
    projection: Linear

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        hidden = self.hidden_norm.forward(graph, graph.input("tokens", self.hidden_size))
        return self.projection.forward(graph, graph.concat(self.embedding_norm.forward(graph, x), hidden))
