"""Mixers that attend: to a sequence's own tokens, to an encoder's output, and within an encoder."""

from dataclasses import dataclass
from typing import Any

from ...backends.cache_spec import AttentionSpec, CrossAttentionSpec, Heads
from ...backends.graph import Tracer
from ...backends.ops import Rope, Tensor
from .linear import Linear
from .module import Cost, Transform, apply_optional
from .norm import Norm


@dataclass(frozen=True, kw_only=True)
class Attention(Transform):
    """Causal self-attention. Causality and the window go by a token's index; its position only feeds `rope`."""

    qkv_proj: Linear  # all queries, then all keys, then all values
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    o_proj: Linear
    heads: Heads
    scale: float
    rope: Rope | None = None
    sliding_window: int | None = None  # counts the token itself

    def cache_spec(self) -> AttentionSpec:
        return AttentionSpec(self.qkv_proj.weight.name, self.heads, self.sliding_window)

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        queries, keys, values = graph.split(self.qkv_proj.forward(graph, x), self.heads.qkv_sizes)
        queries, keys = apply_optional(self.q_norm, graph, queries), apply_optional(self.k_norm, graph, keys)
        if self.rope:
            queries, keys = (graph.rope(each, self.heads.head_dim, self.rope) for each in (queries, keys))
        graph.write_cache(keys, values, self.cache_spec())
        return self.o_proj.forward(graph, graph.paged_attention(queries, self.cache_spec(), self.scale))

    def cost(self) -> Cost:
        query_size, key_size, value_size = self.heads.qkv_sizes
        return super().cost() + Cost(per_key=2 * query_size, cached_values=key_size + value_size)

    def describe(self) -> tuple[Any, ...]:
        rope = self.rope and (self.rope.frequencies, self.rope.scale)
        return "attention", self.heads.qkv_sizes, self.heads.head_dim, self.scale, rope, self.sliding_window


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Transform):
    """Attends to an encoder's output, whose keys and values are computed once for each input."""

    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    heads: Heads
    scale: float
    encoder_length: int

    def cache_spec(self) -> CrossAttentionSpec:
        return CrossAttentionSpec(self.kv_proj.weight.name, self.heads, self.encoder_length)

    def write_cache(self, graph: Tracer, encoder_output: Tensor) -> None:
        keys, values = graph.split(self.kv_proj.forward(graph, encoder_output), self.heads.qkv_sizes[1:])
        graph.write_cache(keys, values, self.cache_spec())

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        attended = graph.paged_attention(self.q_proj.forward(graph, x), self.cache_spec(), self.scale)
        return self.o_proj.forward(graph, attended)

    def cost(self) -> Cost:
        """The engine counts an encoder's rows as context, at the price that self-attention gives for a key."""
        return self.q_proj.cost() + self.o_proj.cost()

    def describe(self) -> tuple[Any, ...]:
        return "cross_attention", self.heads.qkv_sizes, self.heads.head_dim, self.scale, self.encoder_length


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Transform):
    """Every row attends to every row, so nothing is cached."""

    qkv_proj: Linear
    o_proj: Linear
    heads: Heads
    scale: float

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        qkv = graph.split(self.qkv_proj.forward(graph, x), self.heads.qkv_sizes)
        return self.o_proj.forward(graph, graph.bidirectional_attention(qkv, self.heads, self.scale))

    def cost(self) -> Cost:
        return super().cost() + Cost(per_key=2 * self.heads.qkv_sizes[0])

    def describe(self) -> tuple[Any, ...]:
        return "encoder_attention", self.heads.qkv_sizes, self.heads.head_dim, self.scale
