"""What products and embeddings need to know of a type of weights, on either device.

Weights lie in panels of 32 outputs. Each function here gives 16 outputs, one `half` of a panel, a lane for each. Its
`side` is whatever the type keeps outside its panels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .constants import GROUP
from .language.vectors import Vec

STEPS = GROUP // 4
"""A *step* is four inputs, which is what a dot-product instruction takes from each word."""


class PairReader(NamedTuple):
    """For weights multiplied as floats. `read(panel, side, half, k)` gives those of an even input and the next."""

    name: str
    read: Callable[[Any, Any, int, int], tuple[Vec, Vec]]
    dtype: np.dtype[Any]  # that a panel's pointer has


class Decoder(NamedTuple):
    """For weights that are multiplied as integers. A weight is `scale * (code - offset) - minimum`.

    `decode(block, side, half, group, lines)` sets a line of unsigned codes for each step of a group. Then come the
    lines of each run's scale, and of each run's minimum if there are any. A *run* is a group, or half of one.
    """

    name: str
    decode: Callable[[Any, Any, int, int, Any], None]
    block_words: int  # in a panel
    block_groups: int
    offset: int
    num_runs: int = 1
    has_minima: bool = False

    @property
    def num_lines(self) -> int:
        return STEPS + self.num_runs * (1 + self.has_minima)
