"""The types that weights come in."""

from collections.abc import Sequence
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


def _survives(values: NDArray[np.float32], dtype: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype).astype(FLOAT32).view(np.uint32), values.view(np.uint32))
