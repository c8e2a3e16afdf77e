"""The types that weights come in."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BFLOAT16, FLOAT16, FLOAT32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
_CHUNK_BYTES = 1 << 20


def narrowest(parts: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    """A 16-bit type if it holds every value exactly: half the memory traffic, and the same bits out."""
    for dtype in (BFLOAT16, FLOAT16):
        if all(part.dtype == dtype for part in parts):
            return dtype
    for dtype in (BFLOAT16, FLOAT16):
        if all(_survives(chunk.astype(FLOAT32), dtype) for chunk in chunks(parts)):
            return dtype
    return FLOAT32


def chunks(parts: Sequence[NDArray[Any]], multiple: int = 1) -> list[NDArray[Any]]:
    """A `multiple` of rows at a time, few enough to stay in the cache and to need no large temporary."""
    step = (_CHUNK_BYTES // parts[0][0].nbytes // multiple + 1) * multiple
    return [part[first : first + step] for part in parts for first in range(0, len(part), step)]


def slices_of(parts: Iterable[NDArray[Any]], num_rows: int) -> Iterator[list[NDArray[Any]]]:
    """Cuts a stack of parts into slices of `num_rows`, and yields the views that make up each."""
    pieces, room = [], num_rows
    for part in parts:
        while len(part):
            pieces.append(part[:room])
            part, room = part[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], num_rows
    if pieces:
        yield pieces


def stacked(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins the parts. Vectors become float32, and so do matrices of several float types."""
    is_uniform = parts[0].ndim == 2 and len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if is_uniform else [part.astype(FLOAT32) for part in parts])


def _survives(values: NDArray[np.float32], dtype: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(FLOAT32).view(np.uint32), values.view(np.uint32))
