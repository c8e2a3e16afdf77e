"""Mixers that attend: to a sequence's own tokens, to an encoder's output, and within an encoder."""

import functools
from dataclasses import dataclass

from ...backends import ops
from ...backends.cache_spec import AttentionSpec, CrossAttentionSpec, Heads
from ...backends.graph import Tracer
from ...backends.ops import Rope, Tensor
from ...utils.exact import exact_log
from .linear import Linear
from .module import Cost, Transform, Weight, apply_optional
from .norm import Norm
from .positions import RelativeBias


@dataclass(frozen=True)
class ScaleByPosition(Transform):
    """Times `1 + beta * log(1 + position // period)`, which sharpens attention in long contexts."""

    beta: float
    period: int
    num_positions: int

    @functools.cached_property
    def _factors(self) -> tuple[float, ...]:
        return tuple(1 + self.beta * exact_log(1 + count) for count in range(self.num_positions // self.period + 1))

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        return graph.record(ops.ScaleByPosition(Tensor.new(x.rows, x.width), x, self.period, self._factors))


@dataclass(frozen=True, kw_only=True)
class Attention(Transform):
    """Causal self-attention. Causality and the window go by a token's index; its position only feeds `rope`."""

    qkv_proj: Linear  # all queries, then all keys, then all values, then any gates
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    q_scale: ScaleByPosition | None = None
    relative_bias: RelativeBias | None = None
    o_proj: Linear
    heads: Heads
    scale: float
    rope: Rope | None = None
    sliding_window: int | None = None  # counts the token itself
    softcap: float | None = None
    sinks: str | None = None  # the tensor that holds each head's
    gated: bool = False  # the output is multiplied by the gates' sigmoids
    keys_as_values: bool = False  # there is no projection for values: they are the keys before their norm

    def own_weights(self) -> list[Weight]:
        return [Weight.stored_as(self.sinks, self.heads.num_heads)] if self.sinks else []

    def cache_spec(self) -> AttentionSpec:
        return AttentionSpec(self.qkv_proj.weight.name, self.heads, self.sliding_window)

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        query_size, key_size, _ = self.heads.qkv_sizes
        sizes = (query_size, key_size, 0 if self.keys_as_values else key_size, query_size if self.gated else 0)
        queries, keys, values, gates = graph.split(self.qkv_proj.forward(graph, x), sizes)
        values = apply_optional(self.v_norm, graph, keys if self.keys_as_values else values)
        queries, keys = apply_optional(self.q_norm, graph, queries), apply_optional(self.k_norm, graph, keys)
        if self.rope:
            queries, keys = (graph.rope(each, self.heads.head_dim, self.rope) for each in (queries, keys))
        graph.write_cache(keys, values, self.cache_spec())
        queries = apply_optional(self.q_scale, graph, queries)
        sinks, bias = next(iter(self.own_weights()), None), self.relative_bias.bias if self.relative_bias else None
        y = graph.paged_attention(queries, self.cache_spec(), self.scale, self.softcap, sinks, bias)
        return self.o_proj.forward(graph, graph.activate(gates, "sigmoid", y) if self.gated else y)

    def cost(self) -> Cost:
        query_size, key_size, value_size = self.heads.qkv_sizes
        return super().cost() + Cost(per_key=2 * query_size, cached_values=key_size + value_size)


@dataclass(frozen=True, kw_only=True)
class SharedKVAttention(Transform):
    """It has only queries, and attends to the keys and values that an earlier layer wrote."""

    q_proj: Linear
    q_norm: Norm | None
    o_proj: Linear
    source: AttentionSpec
    scale: float
    rope: Rope | None

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        queries = apply_optional(self.q_norm, graph, self.q_proj.forward(graph, x))
        queries = graph.rope(queries, self.source.heads.head_dim, self.rope) if self.rope else queries
        return self.o_proj.forward(graph, graph.paged_attention(queries, self.source, self.scale))

    def cost(self) -> Cost:
        query_size, key_size, value_size = self.source.heads.qkv_sizes
        return super().cost() + Cost(per_key=2 * query_size, cached_values=key_size + value_size)


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Transform):
    """Attends to an encoder's output, whose keys and values are computed once for each input."""

    q_proj: Linear
    kv_proj: Linear
    o_proj: Linear
    heads: Heads
    scale: float
    encoder_length: int
    is_ragged: bool = False  # whether an input may be shorter than that

    @classmethod
    def like(cls, causal: Attention, max_length: int, *, is_ragged: bool = True) -> "CrossAttention":
        """With the same projections. A text encoder's outputs are ragged, and Whisper's are not."""
        return cls(
            q_proj=causal.qkv_proj.first(1),
            kv_proj=causal.qkv_proj.after(1),
            o_proj=causal.o_proj,
            heads=causal.heads,
            scale=causal.scale,
            encoder_length=max_length,
            is_ragged=is_ragged,
        )

    def cache_spec(self) -> CrossAttentionSpec:
        return CrossAttentionSpec(self.kv_proj.weight.name, self.heads, self.encoder_length, self.is_ragged)

    def write_cache(self, graph: Tracer, encoder_output: Tensor) -> None:
        keys, values = graph.split(self.kv_proj.forward(graph, encoder_output), self.heads.qkv_sizes[1:])
        graph.write_cache(keys, values, self.cache_spec())

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        attended = graph.paged_attention(self.q_proj.forward(graph, x), self.cache_spec(), self.scale)
        return self.o_proj.forward(graph, attended)

    def cost(self) -> Cost:
        """The engine counts an encoder's rows as context, at the price that self-attention gives for a key."""
        return self.q_proj.cost() + self.o_proj.cost()


@dataclass(frozen=True, kw_only=True)
class EncoderAttention(Transform):
    """Every row attends to every row of its input, so nothing is cached."""

    qkv_proj: Linear
    o_proj: Linear
    heads: Heads
    scale: float
    relative_bias: RelativeBias | None = None

    @classmethod
    def like(cls, causal: Attention) -> "EncoderAttention":
        return cls(
            qkv_proj=causal.qkv_proj,
            o_proj=causal.o_proj,
            heads=causal.heads,
            scale=causal.scale,
            relative_bias=causal.relative_bias,
        )

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        qkv = graph.split(self.qkv_proj.forward(graph, x), self.heads.qkv_sizes)
        bias = self.relative_bias.bias if self.relative_bias else None
        return self.o_proj.forward(graph, graph.bidirectional_attention(qkv, self.heads, self.scale, bias))

    def cost(self) -> Cost:
        return super().cost() + Cost(per_key=2 * self.heads.qkv_sizes[0])
