"""Cuts a stack of arrays of blocks into whole panels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.constants import PANEL


def whole_panels(parts: Sequence[NDArray[Any]]) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Runs of panels with their rows, which are contiguous. Zeros pad the last."""
    if any(len(part) % PANEL for part in parts[:-1]):
        parts = [np.concatenate(parts)]
    if num_left := len(parts[-1]) % PANEL:
        last = np.zeros((PANEL, parts[0].shape[1]), parts[0].dtype)
        last[:num_left] = parts[-1][-num_left:]
        parts = [*parts[:-1], parts[-1][:-num_left], last]
    first = 0
    for part in filter(len, parts):
        yield slice(first, first + len(part) // PANEL), np.ascontiguousarray(part)
        first += len(part) // PANEL
