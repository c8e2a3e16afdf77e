"""What a block keeps for each of its queries, and the softmax on it.

A query belongs to one lane group, which alone touches its *record* in shared memory: the largest score in each lane
(and later the peak), the sums of the weights, a few scalars, the query, and its outputs.
"""

import math
from typing import Any, TypeAlias

from ..constants import PAGE_SIZE
from ..functions import maximum
from ..int8_cache import round_query
from ..language.cuda.blocks import float_registers
from ..language.loops import unrolled, unrolled_by
from ..language.partial import store_first
from ..language.pointers import Floats, Ints, Weights, as_ints, is_int8
from ..language.primitive import inline
from ..language.vectors import LANES, bits_of, fma, load, splat, store, store_private, to_floats
from ..softmax import bias_of, biased, capped, masked, peak_of, total_of
from .attention_chains import weigh_block
from .attention_stages import STAGE_COLUMNS

_SUMS, QUERY = LANES, 3 * LANES
_LOW, _HIGH, ROW, HEAD, _QUERY_SCALE = range(2 * LANES, 2 * LANES + 5)

Softmax: TypeAlias = Any
"""The scale, the softcap or 0, the sinks, a `RelativeBias`'s table and its reach or 0, and each row's own index."""


def record_floats(head_dim: int, value_dim: int) -> int:
    """An odd number of vectors, so that the two lane groups of a warp use different banks."""
    return (QUERY // LANES + -(-head_dim // LANES) + -(-value_dim // STAGE_COLUMNS) * 4 | 1) * LANES


@inline
def outputs_of(record: Floats, head_dim: int) -> Floats:
    return record + (QUERY + (head_dim + LANES - 1) // LANES * LANES)


@inline
def visible(row_indices: Ints, row: int, window: int) -> tuple[int, int]:
    """The bounds of the keys that a row sees."""
    return max(row_indices[row] + 1 - window, 0), row_indices[row] + 1


@inline
def bounds_of(record: Floats) -> tuple[int, int]:
    return as_ints(record)[_LOW] + 0, as_ints(record)[_HIGH] + 0


@inline
def open_record(cache: Weights, record: Floats, source: Floats, head_dim: int, value_dim: int, place: Any) -> None:
    """`place` is the query's row, its head, and the bounds of the keys that it sees."""
    scalars, outputs = as_ints(record), outputs_of(record, head_dim)
    if is_int8(cache):
        record[_QUERY_SCALE] = round_query(record + QUERY, source, outputs, head_dim)
    else:
        for k in unrolled_by(4, range(0, head_dim, LANES)):
            store_private(record + (QUERY + k), load(source + k))
    for k in range(0, (value_dim + STAGE_COLUMNS - 1) // STAGE_COLUMNS * STAGE_COLUMNS, LANES):
        store_private(outputs + k, splat(0.0))
    store_private(record, splat(-math.inf))
    store_private(record + _SUMS, splat(0.0))
    scalars[ROW], scalars[HEAD], scalars[_LOW], scalars[_HIGH] = place


@inline
def finish_scores(cache: Weights, record: Floats, block: Floats, first: int, scales: Any, softmax: Softmax) -> None:
    """From a block's finished chains to its scores, in place. `scales` are those of an int8 cache's keys."""
    scale, softcap, _, biases, reach, own_indices = softmax
    scalars = as_ints(record)
    for number in unrolled(range(4)):
        key, scores = first + number * PAGE_SIZE, load(block + number * PAGE_SIZE)
        if is_int8(cache):
            scores = fma(to_floats(bits_of(scores)), scales[number] * record[_QUERY_SCALE], 0.0)
        if reach:
            scores = biased(scores, key, bias_of(biases, scalars[HEAD], reach, own_indices[scalars[ROW]]))
        store_private(block + number * PAGE_SIZE, capped(scores, scale, softcap) if softcap else scores)


@inline
def note_largest(record: Floats, block: Floats, first: int) -> None:
    (low, high), largest = bounds_of(record), load(record)
    for number in unrolled(range(4)):
        largest = maximum(masked(load(block + number * PAGE_SIZE), first + number * PAGE_SIZE, low, high), largest)
    store_private(record, largest)


@inline
def final_scale(scale: float, softcap: float) -> float:
    """What is left to multiply a finished score by."""
    return softcap if softcap else scale


@inline
def find_peak(record: Floats, softmax: Softmax) -> None:
    store(record, peak_of(load(record), final_scale(softmax[0], softmax[1]), softmax[2][as_ints(record)[HEAD]]))


@inline
def weigh_scores(cache: Weights, record: Floats, block: Floats, first: int, scales: Any, softmax: Softmax) -> None:
    """From a block's scores to its weights, in place. `scales` are those of an int8 cache's values."""
    scores, (low, high) = float_registers(4), bounds_of(record)
    for number in unrolled(range(4)):
        scores[number] = load(block + number * PAGE_SIZE)
    view = (0, first, low, high, final_scale(softmax[0], softmax[1]), load(record))
    store_private(record + _SUMS, weigh_block(cache, block, scores, scales, view, load(record + _SUMS)))


@inline
def write_outputs(record: Floats, y: Floats, y_stride: int, head_dim: int, value_dim: int, sinks: Floats) -> None:
    row, head = as_ints(record)[ROW], as_ints(record)[HEAD]
    target, total = y + (row * y_stride + head * value_dim), total_of(load(record + _SUMS), sinks[head], load(record))
    for k in range(0, value_dim, LANES):
        store_first(target + k, load(outputs_of(record, head_dim) + k) / total, value_dim - k)
