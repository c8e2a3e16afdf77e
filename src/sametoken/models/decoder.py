"""The forward pass that every family shares."""

from dataclasses import dataclass

from ..backends.interface import BlockOps, Linear, Matrix, Norm, Ops, Tensor
from .architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class CrossAttention:
    norm: Norm
    queries: Linear
    keys_and_values: Linear
    out: Linear


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    query_norm: Norm | None
    key_norm: Norm | None
    attention_out: Linear
    attention_out_norm: Norm | None
    cross_attention: CrossAttention | None
    mlp_norm: Norm
    mlp_in: Linear
    mlp_out: Linear
    mlp_out_norm: Norm | None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    architecture: Architecture
    tokens: Matrix
    project_in: Linear | None
    positions: Matrix | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    project_out: Linear | None
    head: Linear

    def forward(self, ops: Ops) -> Tensor:
        """The logits of the rows that asked for them."""
        x = ops.embed_tokens(self.tokens)
        if self.architecture.embedding_scale != 1:
            x = ops.scale(x, self.architecture.embedding_scale)
        x = ops.linear(x, self.project_in) if self.project_in else x
        if self.positions is not None:
            x = ops.add(x, ops.embed_positions(self.positions))
        for index in range(len(self.layers)):
            x = self._block(ops, x, index)
        x = _normalize(ops, x, self.final_norm)
        return ops.linear(ops.linear(x, self.project_out) if self.project_out else x, self.head)

    def store_source(self, ops: BlockOps, encoded: Tensor) -> Tensor:
        """Put each layer's keys and values for the encoder's rows in the cache."""
        for index, layer in enumerate(self.layers):
            assert layer.cross_attention
            both = ops.linear(encoded, layer.cross_attention.keys_and_values)
            keys, values = ops.split(both, self.architecture.heads.qkv_widths[1:])
            ops.store(keys, values, index)
        return encoded

    def _block(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer, block = self.layers[index], self.architecture.block
        attended = self._attend(ops, x if block == "norm last" else ops.normalize(x, layer.attention_norm), index)
        out = layer.attention_out
        if cross := layer.cross_attention:
            x, out = ops.add(x, ops.linear(attended, out)), cross.out
            queries = ops.linear(ops.normalize(x, cross.norm), cross.queries)
            attended = ops.attend_source(queries, index, self.architecture.layers[index].scale)
        if index == len(self.layers) - 1:  # the other rows have left all that they owe in the cache
            x, attended = ops.keep_logit_rows(x), ops.keep_logit_rows(attended)
        y = ops.add(x, _normalize(ops, ops.linear(attended, out), layer.attention_out_norm))
        if block == "norm last":
            y = ops.normalize(y, layer.attention_norm)
            return ops.normalize(ops.add(y, self._mlp(ops, y, layer)), layer.mlp_norm)
        return ops.add(y, self._mlp(ops, ops.normalize(x if block == "parallel" else y, layer.mlp_norm), layer))

    def _attend(self, ops: Ops, x: Tensor, index: int) -> Tensor:
        layer, heads, attention = self.layers[index], self.architecture.heads, self.architecture.layers[index]
        queries, keys, values = ops.split(ops.linear(x, layer.qkv), heads.qkv_widths)
        queries, keys = _normalize(ops, queries, layer.query_norm), _normalize(ops, keys, layer.key_norm)
        if attention.rotary is not None:
            queries = ops.rotate(queries, heads.width, attention.rotary)
            keys = ops.rotate(keys, heads.width, attention.rotary)
        return ops.attend(queries, keys, values, index, attention.scale, attention.window)

    def _mlp(self, ops: Ops, x: Tensor, layer: Layer) -> Tensor:
        hidden, factor = ops.linear(x, layer.mlp_in), None
        if self.architecture.gated:
            hidden, factor = ops.split(hidden, [self.architecture.mlp_width] * 2)
        hidden = ops.activate(hidden, self.architecture.activation, factor)
        return _normalize(ops, ops.linear(hidden, layer.mlp_out), layer.mlp_out_norm)


def _normalize(ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
    return ops.normalize(x, norm) if norm else x
