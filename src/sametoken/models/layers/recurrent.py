"""Mixers that carry a state of a fixed size from token to token."""

import math
from dataclasses import dataclass

from ...backends import ops
from ...backends.cache_spec import ConvStateSpec, MatrixStateSpec
from ...backends.graph import Tracer
from ...backends.ops import Activation, Tensor
from .linear import Linear
from .module import Module, Transform, Weight


@dataclass(frozen=True)
class CausalConv(Transform):
    """Each channel over its own last `kernel_size` inputs."""

    name: str
    num_channels: int
    kernel_size: int
    bias: bool = False
    activation: Activation | None = None

    def own_weights(self) -> list[Weight]:
        name, stored_shape = f"{self.name}.weight", (self.num_channels, 1, self.kernel_size)
        taps = Weight(name, (math.prod(stored_shape),), parts=((name, stored_shape[::-1]),), transposed=True)
        return [taps, Weight.stored_as(f"{self.name}.bias", self.num_channels)] if self.bias else [taps]

    def cache_spec(self) -> ConvStateSpec:
        return ConvStateSpec(self.name, self.num_channels, self.kernel_size)

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        taps, *bias = self.own_weights()
        y = graph.record(
            ops.CausalConv(Tensor.new(x.rows, x.width), self.cache_spec(), x, taps, next(iter(bias), None))
        )
        return graph.activate(y, self.activation) if self.activation else y


@dataclass(frozen=True, kw_only=True)
class ShortConv(Transform):
    """LFM2's: a convolution with a gate before it and one after."""

    in_proj: Linear  # the first gate, the second, and the input
    conv: CausalConv
    out_proj: Linear

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        before, after, x = graph.split(self.in_proj.forward(graph, x), [self.conv.num_channels] * 3)
        return self.out_proj.forward(graph, graph.multiply(self.conv.forward(graph, graph.multiply(x, before)), after))


@dataclass(frozen=True)
class Recurrence(Module):
    """The matrix state that gated DeltaNet and Mamba-2 have in common, and the weights that make it decay."""

    spec: MatrixStateSpec  # its name is the mixer's
    dt_limits: tuple[float, float] = (0.0, math.inf)
    tiled: bool = False  # as in `ops.LinearAttention`

    def own_weights(self) -> list[Weight]:
        return [Weight.stored_as(f"{self.spec.name}.{name}", self.spec.num_heads) for name in ("A_log", "dt_bias")]

    def cache_spec(self) -> MatrixStateSpec:
        return self.spec

    def forward(self, graph: Tracer, qkv: list[Tensor], dt: Tensor, beta: Tensor | None = None) -> Tensor:
        """With `beta` it follows the delta rule, at that rate. Otherwise the rate is the time step."""
        (a_log, dt_bias), (queries, keys, values) = self.own_weights(), qkv
        both = graph.record(ops.Discretize(Tensor.new(dt.rows, 2 * dt.width), dt, a_log, dt_bias, self.dt_limits))
        decays, dt = graph.split(both, [dt.width] * 2)
        out = Tensor.new(values.rows, values.width)
        inputs = (queries, keys, values, decays, beta or dt)
        return graph.record(ops.LinearAttention(out, self.spec, *inputs, bool(beta), self.tiled))


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Transform):
    in_proj: Linear  # queries, keys and values, and then the output's gate
    gate_proj: Linear  # for each head its rate, and then for each its time step
    conv: CausalConv
    q_norm: Transform
    k_norm: Transform
    recurrence: Recurrence
    norm: Transform
    out_proj: Linear

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        spec = self.recurrence.spec
        qkv, gate = graph.split(self.in_proj.forward(graph, x), [sum(spec.qkv_sizes), spec.qkv_sizes[2]])
        beta, dt = graph.split(self.gate_proj.forward(graph, x), [spec.num_heads] * 2)
        queries, keys, values = graph.split(self.conv.forward(graph, qkv), spec.qkv_sizes)
        normed = [self.q_norm.forward(graph, queries), self.k_norm.forward(graph, keys), values]
        y = self.recurrence.forward(graph, normed, dt, graph.activate(beta, "sigmoid"))
        return self.out_proj.forward(graph, graph.activate(gate, "silu", self.norm.forward(graph, y)))


@dataclass(frozen=True, kw_only=True)
class Mamba2(Transform):
    """Its x, B and C are the recurrence's values, keys and queries."""

    in_proj: Linear  # the output's gate, then x, B and C, and then each head's time step
    conv: CausalConv
    recurrence: Recurrence
    skip: Transform  # D
    norm: Transform
    out_proj: Linear

    def forward(self, graph: Tracer, x: Tensor) -> Tensor:
        spec = self.recurrence.spec
        sizes = [spec.qkv_sizes[2], sum(spec.qkv_sizes), spec.num_heads]
        gate, mixed, dt = graph.split(self.in_proj.forward(graph, x), sizes)
        values, keys, queries = graph.split(self.conv.forward(graph, mixed), spec.qkv_sizes[::-1])
        y = graph.add(self.recurrence.forward(graph, [queries, keys, values], dt), self.skip.forward(graph, values))
        return self.out_proj.forward(graph, self.norm.forward(graph, graph.activate(gate, "silu", y)))
