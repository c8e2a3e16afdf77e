"""The forward pass that every family shares."""

from dataclasses import dataclass

from ..backends.interface import Linear, Matrix, Norm, Ops, Tensor
from .architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention_out: Linear
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: Architecture
    tokens: Matrix
    positions: Matrix | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear

    def forward(self, ops: Ops) -> Tensor:
        """The logits of the rows that asked for them."""
        x = ops.embed_tokens(self.tokens)
        if self.positions is not None:
            x = ops.add(x, ops.embed_positions(self.positions))
        for index, layer in enumerate(self.layers):
            attended = self._attend(ops, ops.normalize(x, layer.attention_norm), index)
            if index == len(self.layers) - 1:  # the other rows have left all that they owe in the cache
                x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
            x = ops.add(x, ops.linear(attended, layer.attention_out))
            x = ops.add(x, self._mlp(ops, ops.normalize(x, layer.mlp_norm), layer))
        return ops.linear(ops.normalize(x, self.final_norm), self.head)

    def _attend(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        heads, attention = self.architecture.heads, self.architecture.layers[index]
        widths = [count * heads.width for count in (heads.num_queries, heads.num_kv, heads.num_kv)]
        queries, keys, values = ops.split(ops.linear(x, self.layers[index].qkv), widths)
        if attention.rotary is not None:
            queries = ops.rotate(queries, heads.width, attention.rotary)
            keys = ops.rotate(keys, heads.width, attention.rotary)
        return ops.attend(queries, keys, values, index, attention.scale, attention.window)

    def _mlp(self, ops: Ops, x: Tensor, layer: Layer) -> Tensor:
        hidden, factor = ops.linear(x, layer.mlp_in), None
        if self.architecture.gated:
            hidden, factor = ops.split(hidden, [self.architecture.mlp_width] * 2)
        return ops.linear(ops.activate(hidden, self.architecture.activation, factor), layer.mlp_out)
