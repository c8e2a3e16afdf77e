"""Attention's scores with a latent cache, whose values are the first columns of its keys.

Order: that of `float_attention`. A score is one chain of fused multiply-adds over a key's columns, ascending.

A page holds its keys once, as [16][head_dim], which is how `float_attention` reads values. Scores run across keys, so
a few columns of a block of keys are transposed into the nearest cache, where all the queries of a piece read them.
"""

from typing import Annotated, Any

import numpy as np

from ...utils.floats import FLOAT16, FLOAT32
from ..constants import PAGE_SIZE
from ..language.compiler import Kernel
from ..language.cpu.target import TILE_VECTORS
from ..language.cpu.threads import call_entry
from ..language.cpu.tiles import TILE_COLUMNS, Tile, add_outer, load_row, load_tile, store_tile, with_tile
from ..language.cpu.transpose import transpose_floats
from ..language.pointers import Floats, Ints, Longs, PointerType, Weights, as_address, as_longs, prefetch, store_longs
from ..language.primitive import inline
from ..language.vectors import LANES
from .query_tiles import QUERY_TILE, cell_of, later_page, pages_ahead, register_tiles

_CHUNK = 96  # columns
_ARGUMENT_FLOATS = 2 * LANES
SCRATCH_FLOATS = _ARGUMENT_FLOATS + _CHUNK * TILE_COLUMNS


@inline
def score_piece(entry: int, low: int, high: int, scratch: Floats, operands: Any) -> None:
    """One of `SCORE_KERNELS` is called by its address, so that only a model that needs it waits for it to compile."""
    words = as_longs(as_address(scratch))
    store_longs(words, operands)
    call_entry(entry, low, high, 0, as_address(scratch + _ARGUMENT_FLOATS), words)


@inline
def _score(
    zeros: Tile, queries: Floats, scores: Floats, keys: Floats, ahead: Weights, further: Weights, first: int, end: int
) -> None:
    """Continues the chains over the columns from `first` to `end`. It fetches as much of later pages, in order."""
    sums = load_tile(zeros, scores, TILE_COLUMNS) if first else zeros
    for k in range(first, end):
        prefetch(ahead + k * PAGE_SIZE)
        if TILE_VECTORS == 2:
            prefetch(further + k * PAGE_SIZE)
        row = load_row(keys + (k - first) * PAGE_SIZE, _CHUNK * PAGE_SIZE)
        sums = add_outer(sums, queries + k * QUERY_TILE, 1, row)
    store_tile(scores, TILE_COLUMNS, sums)


def _score_kernel(dtype: np.dtype[Any]) -> Kernel:
    def score(
        low: int,
        high: int,
        part: int,
        transposed: Floats,
        queries: Floats,
        scores: Floats,
        height: int,
        count: int,
        cache: Any,
        pages: Ints,
        last: int,
        stride: int,
        head_dim: int,
        following: Longs,
    ) -> None:
        """Items are keys, in whole blocks. The scratch holds [page][column][16]."""
        keys, (num_tiles, rows) = (cache, pages, last, stride, head_dim, following), register_tiles(count)
        for key in range(low, high, TILE_COLUMNS):
            number = key // PAGE_SIZE
            later = number + pages_ahead(cache)
            ahead, further = later_page(keys, later), later_page(keys, later + 1)
            for first in range(0, head_dim, _CHUNK):
                end = min(first + _CHUNK, head_dim)
                for vector in range(TILE_VECTORS):
                    page = cache + pages[min(number + vector, last)] * stride
                    for k in range(first, end, LANES):
                        transpose_floats(page + k, head_dim, transposed + (vector * _CHUNK + k - first) * PAGE_SIZE)
                for tile in range(num_tiles):
                    target = cell_of(scores, height, key) + tile * rows * TILE_COLUMNS
                    arguments = (queries + tile * rows, target, transposed, ahead, further, first, end)
                    with_tile(min(rows, count - tile * rows), _score, arguments)

    score.__name__, score.__annotations__["cache"] = f"score_latent_{dtype}", Annotated[Any, PointerType(dtype)]
    return Kernel(score)


SCORE_KERNELS = {dtype: _score_kernel(dtype) for dtype in (FLOAT16, FLOAT32)}
