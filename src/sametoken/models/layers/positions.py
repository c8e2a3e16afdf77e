"""Position encodings other than rope and a learned table."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...backends import ops
from ...utils.exact import power
from .module import Module, Weight


@dataclass(frozen=True)
class RelativeBias(Module):
    """T5's: each head adds a learned number to a score, by the bucket of the key's offset from the query."""

    name: str
    num_heads: int
    num_buckets: int
    max_distance: int
    bidirectional: bool

    @functools.cached_property
    def bias(self) -> ops.RelativeBias:
        name, offsets = f"{self.name}.weight", ops.RelativeBias.offsets(self.max_distance)
        table = Weight(
            name,
            (self.num_heads * len(offsets),),
            parts=((name, (self.num_heads, self.num_buckets)),),
            transposed=True,
            column_order=np.array([self.bucket(offset) for offset in offsets]),
        )
        return ops.RelativeBias(table, self.max_distance)

    def bucket(self, offset: int) -> int:
        """Near offsets have one each. The others share them on a logarithmic scale, which integers give exactly."""
        count = self.num_buckets // 2 if self.bidirectional else self.num_buckets
        distance, near = abs(offset) if self.bidirectional else max(-offset, 0), count // 2
        far = count - near
        passed = sum(distance**far * near**step >= self.max_distance**step * near**far for step in range(1, far))
        return min(distance, near) + passed + count * (self.bidirectional and offset > 0)

    def own_weights(self) -> list[Weight]:
        assert isinstance(self.bias.table, Weight)
        return [self.bias.table]


def sinusoids(num_positions: int, width: int) -> NDArray[np.float32]:
    """Sines and then cosines. Each row is the last one turned, since `np.sin` differs between CPUs."""
    angles = np.array([power(10000, -index / width) for index in range(0, width, 2)])
    series, term = [np.zeros_like(angles), np.zeros_like(angles)], np.ones_like(angles)
    for order in range(24):
        series[order % 2] += math.copysign(1, 1.5 - order % 4) * term
        term = term * angles / (order + 1)
    (cos, sin), rows = series, [(np.zeros_like(angles), np.ones_like(angles))]
    while len(rows) < num_positions:
        sines, cosines = rows[-1]
        rows.append((sines * cos + cosines * sin, cosines * cos - sines * sin))
    return np.array(rows, np.float32).reshape(num_positions, -1)[:, :width]
