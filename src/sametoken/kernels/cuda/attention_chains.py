"""Continues attention's chains over a stage: those of scores over a key's elements, and those of outputs over keys.

No chain gets a link for padding or for a key that its query does not see: even `fma(0, 0, sum)` can change a zero's
sign. With an int8 cache the links are exact, and such keys have a weight of zero.
"""

from typing import Any, TypeAlias

from ..constants import PAGE_SIZE
from ..functions import maximum
from ..int8_cache import scaled_weights, store_rounded, weight_scales
from ..language.cuda.blocks import float_registers, get_four, group_index, lane_index, opaque
from ..language.cuda.cache_elements import add_link
from ..language.loops import unrolled, unrolled_by
from ..language.pointers import Floats, Weights, is_int8
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, bits_of, fma, load, splat, store, store_private, to_floats
from ..softmax import masked, weights_of
from .attention_stages import BLOCK_KEYS, NUM_GROUPS, ROW_FLOATS

MAX_QUERIES_PER_GROUP = 4
_WEIGHT_SCALE = BLOCK_KEYS // 2  # the word after a block's rounded weights

Product: TypeAlias = Any
"""Query 0's 64 sums and their stride; its factors and their stride; the stage; and whether the sums start from zero
and whether they are outputs."""


@inline
def weigh_block(cache: Weights, block: Floats, scores: Any, scales: Any, view: Any, sums: Vec) -> Vec:
    """Writes one query's weights for a block, as the factors of its outputs, and returns `sums` with them added.

    `view` is where the block starts among the registers `scores` and `scales`, its first key, the bounds of the keys
    that the query sees, the scores' scale and their peak.
    """
    at, first, low, high, scale, peak = view
    scaled, largest, total = float_registers(4), splat(0.0), splat(0.0)
    for number in unrolled(range(4)):
        key = first + number * PAGE_SIZE
        weights = weights_of(masked(scores[at + number], key, low, high), scale, peak)
        sums += weights
        scaled[number] = scaled_weights(weights, scales[at + number], key, low, high) if is_int8(cache) else weights
        largest, total = maximum(scaled[number], largest), total + scaled[number]
    if is_int8(cache):
        block_scale, inverse = weight_scales(largest, total)
        for number in unrolled(range(4)):
            store_rounded(block + number * PAGE_SIZE // 2, scaled[number], inverse)
        block[_WEIGHT_SCALE] = block_scale
    else:
        for number in unrolled(range(4)):
            store(block + number * PAGE_SIZE, scaled[number])
    return sums


@inline
def add_int8_block(dots: Vec, block: Floats, sums: Vec) -> Vec:
    """`block` holds the weights that gave these dot products."""
    return fma(to_floats(bits_of(dots)), block[_WEIGHT_SCALE], sums)


@inline
def continue_column(cache: Weights, total: Vec, factors: Floats, stage: Floats, first: int, count: int) -> Vec:
    """One query's chain for one column, over `count` rows of a long block's stage. A row has four links."""
    for row in unrolled_by(8, range(count)):
        a, b, c, d = get_four(factors + 4 * row)
        w, x, y, z = get_four(stage + ((first + row) * ROW_FLOATS + 4 * lane_index()))
        total = add_link(cache, d, z, add_link(cache, c, y, add_link(cache, b, x, add_link(cache, a, w, total))))
    return total


@inline
def _link_row(cache: Weights, sums: Any, at: int, factor: Vec, row: Any) -> None:
    sums[at], sums[at + 1] = add_link(cache, factor, row[0], sums[at]), add_link(cache, factor, row[1], sums[at + 1])
    sums[at + 2] = add_link(cache, factor, row[2], sums[at + 2])
    sums[at + 3] = add_link(cache, factor, row[3], sums[at + 3])


@inline
def _load_sums(cache: Weights, sums: Any, at: int, product: Product, query: int) -> None:
    targets, stride, _, _, _, is_first, are_outputs = product
    if not is_first and not (is_int8(cache) and are_outputs):
        for vector in unrolled(range(4)):
            sums[at + vector] = load(targets + (query * stride + vector * LANES))


@inline
def _store_sums(cache: Weights, sums: Any, at: int, product: Product, query: int) -> None:
    targets, stride, factors, factor_stride, _, _, are_outputs = product
    for vector in unrolled(range(4)):
        target, values = targets + (query * stride + vector * LANES), sums[at + vector]
        if is_int8(cache) and are_outputs:
            values = add_int8_block(values, factors + query * factor_stride, load(target))
        store_private(target, values)


@inline
def continue_queries(cache: Weights, product: Product, count: int, num_links: int, per_group: int) -> None:
    """A register tile: this group's share of `count` queries by 64 sums, over a multiple of four links.

    `per_group` is a constant. A group with fewer queries computes its first again, and drops the result.
    """
    _, _, factors, stride, stage, _, _ = product
    sums, group = float_registers(16), opaque(group_index())
    for index in unrolled(range(per_group)):
        query = group + index * NUM_GROUPS
        if query < count:
            _load_sums(cache, sums, 4 * index, product, query)
    for link in unrolled_by(1, range(0, num_links, 4)):
        rows = stage + (link * ROW_FLOATS + 4 * lane_index())
        w, x = get_four(rows), get_four(rows + ROW_FLOATS)
        y, z = get_four(rows + 2 * ROW_FLOATS), get_four(rows + 3 * ROW_FLOATS)
        for index in unrolled(range(per_group)):
            query = group + index * NUM_GROUPS
            a, b, c, d = get_four(factors + ((query if query < count else group) * stride + link))
            _link_row(cache, sums, 4 * index, a, w)
            _link_row(cache, sums, 4 * index, b, x)
            _link_row(cache, sums, 4 * index, c, y)
            _link_row(cache, sums, 4 * index, d, z)
    for index in unrolled(range(per_group)):
        query = group + index * NUM_GROUPS
        if query < count:
            _store_sums(cache, sums, 4 * index, product, query)


@inline
def continue_query(cache: Weights, product: Product, query: int, low: int, high: int) -> None:
    """One query's 64 sums, over exactly the links from `low` to `high`."""
    _, _, factors, stride, stage, _, _ = product
    sums = float_registers(4)
    _load_sums(cache, sums, 0, product, query)
    for link in unrolled_by(4, range(low, high)):
        row = get_four(stage + (link * ROW_FLOATS + 4 * lane_index()))
        _link_row(cache, sums, 0, splat(factors[query * stride + link]), row)
    _store_sums(cache, sums, 0, product, query)
