"""Writes the paged cache. In a page, each head has its keys as [head_dim][16] and then its values as [16][head_dim].

A latent cache has one head, and only keys, which lie as values do.
"""

from .constants import PAGE_SIZE
from .functions import float16_bits
from .int8_cache import SCALE_BYTES, rotated, write_int8
from .language.compiler import Kernel
from .language.pointers import Floats, Ints, Longs, Weights, as_address, as_floats, cast_like, is_float16, is_int8
from .language.primitive import inline
from .language.sharing import lane_share, shared_range, store_scalar
from .language.shorts import store_shorts
from .language.vectors import LANES, load


@inline
def head_size(cache: Weights, head_dim: int) -> int:
    return int(2 * PAGE_SIZE * head_dim + SCALE_BYTES * is_int8(cache))


@inline
def head_of(layer_cache: Weights, head: int, head_dim: int) -> Weights:
    return layer_cache + head * head_size(layer_cache, head_dim)


@inline
def scales_of(page: Weights, head_dim: int) -> Floats:
    """From a head's keys in an int8 page."""
    return as_floats(page + 2 * PAGE_SIZE * head_dim)


@inline
def _write(target: Weights, stride: int, source: Floats, head_dim: int, scratch: Floats) -> None:
    if is_float16(target):
        rounded = cast_like(target, as_address(scratch))
        for first in range(0, head_dim, LANES):
            store_shorts(rounded + first, float16_bits(load(source + first)))
        for k in shared_range(lane_share(), 0, head_dim, 1):
            store_scalar(target + k * stride, rounded[k])
    else:
        for k in shared_range(lane_share(), 0, head_dim, 1):
            store_scalar(target + k * stride, source[k])


@inline
def _page_end(row: int, num_rows: int, indices: Ints) -> int:
    """The first row from this one on that does not continue the page of the row before."""
    while 0 < row < num_rows and indices[row] % PAGE_SIZE and indices[row] == indices[row - 1] + 1:
        row += 1
    return row


@Kernel
def write_cache(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    keys: Floats,
    keys_stride: int,
    values: Floats,
    values_stride: int,
    indices: Ints,
    table_starts: Ints,
    page_tables: Ints,
    cache: Weights,
    page_stride: int,
    head_dim: int,
    is_latent: int,
    num_rows: Longs,
) -> None:
    """The rows of a page share cache lines, so on a CPU they all go to the task that has the first of them."""
    if lane_share()[1] == 1:
        start, stop = _page_end(start, num_rows[0], indices), _page_end(stop, num_rows[0], indices)
    for row in range(start, stop):
        page, slot = page_tables[table_starts[row] + indices[row] // PAGE_SIZE], indices[row] % PAGE_SIZE
        block = head_of(cache, head, head_dim) + page * page_stride
        key, value = keys + (row * keys_stride + head * head_dim), values + (row * values_stride + head * head_dim)
        if is_int8(cache):
            scales = scales_of(block, head_dim) + slot
            scales[0] = write_int8(block + 2 * slot, 2 * PAGE_SIZE, 1, rotated(key, scratch, head_dim, False), head_dim)
            scales[PAGE_SIZE] = write_int8(
                block + ((PAGE_SIZE + slot - slot % 2) * head_dim + slot % 2), 4, 2, value, head_dim
            )
        elif is_latent:
            _write(block + slot * head_dim, 1, key, head_dim, scratch)
        else:
            _write(block + slot, PAGE_SIZE, key, head_dim, scratch)
            _write(block + (PAGE_SIZE + slot) * head_dim, 1, value, head_dim, scratch)
