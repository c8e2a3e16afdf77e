"""From a window's log-mel frames to the rows that a decoder attends to."""

import math
from dataclasses import dataclass

from ..backends.interface import Activation, BlockOps, Heads, Linear, Matrix, Norm, Tensor
from .decoder import Layer


@dataclass(frozen=True, kw_only=True)
class Encoder:
    heads: Heads
    activation: Activation
    convolutions: tuple[Linear, Linear]
    positions: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm

    def forward(self, ops: BlockOps, x: Tensor) -> Tensor:
        for stride, convolution in enumerate(self.convolutions, 1):
            x = ops.activate(ops.linear(ops.neighbours(x, stride), convolution), "gelu")
        x = ops.add(x, ops.table(self.positions))
        for layer in self.layers:
            qkv = ops.linear(ops.normalize(x, layer.attention_norm), layer.qkv)
            queries, keys, values = ops.split(qkv, self.heads.qkv_widths)
            attended = ops.attend_all(queries, keys, values, self.heads, 1 / math.sqrt(self.heads.width))
            x = ops.add(x, ops.linear(attended, layer.attention_out))
            hidden = ops.activate(ops.linear(ops.normalize(x, layer.mlp_norm), layer.mlp_in), self.activation)
            x = ops.add(x, ops.linear(hidden, layer.mlp_out))
        return ops.normalize(x, self.final_norm)
