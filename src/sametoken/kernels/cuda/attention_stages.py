"""Moves a head's keys and values from their pages to shared memory, a *stage* at a time.

A stage is 64 rows of [16 lanes][4 elements], so that a thread reads its four with one instruction. Each thread first
*fetches* its share into registers, then computes on the stage before while those loads are in flight, and then *puts*
them. Slots that no query sees are moved like any other: the page table names a page for them, and pages end in slack.
"""

from typing import Any, TypeAlias

from ..constants import PAGE_SIZE
from ..int8_cache import WEIGHT_BLOCK
from ..language.cuda.blocks import group_index, lane_index, opaque
from ..language.cuda.cache_elements import load_elements, put_elements
from ..language.loops import unrolled
from ..language.pointers import Floats, Weights, is_int8
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, load
from ..pages import scales_of

NUM_GROUPS = 8
BLOCK_KEYS = WEIGHT_BLOCK
LONG_BLOCK_KEYS = 4 * BLOCK_KEYS
STAGE_ROWS = STAGE_COLUMNS = 4 * LANES
ROW_FLOATS = STAGE_COLUMNS + 4  # so that a latent cache's keys, which are put down a column, fall in different banks
STAGE_FLOATS = STAGE_ROWS * ROW_FLOATS
NUM_FETCHED = STAGE_ROWS * 4 // NUM_GROUPS
_TURNS = NUM_FETCHED // 4

Pages: TypeAlias = Any
"""One head's keys in page 0, a page table, its last entry, the page stride, `head_dim`, and whether it is latent."""


@inline
def in_elements(cache: Weights, count: int) -> int:
    """How many elements hold so many columns of a key, or so many keys of a value's column."""
    return count // 2 if is_int8(cache) else count


@inline
def _page(pages: Pages, key: int) -> Weights:
    cache, table, last, stride, _, _ = pages
    return cache + table[min(key // PAGE_SIZE, last)] * stride


@inline
def _load(page: Weights, element: int) -> Vec:
    return load_elements(page + (2 * element if is_int8(page) else element))


@inline
def _values(pages: Pages, key: int) -> Weights:
    return _page(pages, key) + (0 if pages[5] else PAGE_SIZE * pages[4])


@inline
def fetch_scales(scales: Any, pages: Pages, key: int, num_pages: int, of_values: bool) -> None:
    """Those of an int8 cache, into a register for each page."""
    if is_int8(pages[0]):
        for number in unrolled(range(num_pages)):
            scales[number] = load(scales_of(_page(pages, key + number * PAGE_SIZE), pages[4]) + of_values * PAGE_SIZE)


@inline
def fetch_keys(fetched: Any, pages: Pages, key: int, first: int, count: int) -> None:
    """Row i is element `first + i` of a block's keys, up to `count`. A thread gets its slot of each of four pages."""
    head_dim, is_latent, group = pages[4], pages[5], opaque(group_index())  # hoisted addresses would fill the registers
    for number in unrolled(range(4)):
        page = _page(pages, key + number * PAGE_SIZE)
        if is_latent:  # its keys lie as values do, so lanes run along a key
            for turn in unrolled(range(_TURNS)):
                slot, row = group + turn % 2 * NUM_GROUPS, turn // 2 * LANES
                fetched[4 * turn + number] = _load(page, slot * head_dim + first + row)
        else:
            for turn in unrolled(range(_TURNS)):
                if turn * NUM_GROUPS < count:
                    fetched[4 * turn + number] = _load(page, (first + group + turn * NUM_GROUPS) * PAGE_SIZE)


@inline
def fetch_values(fetched: Any, pages: Pages, key: int, column: int) -> None:
    """The rows are a block's keys. A thread gets its column from each of four vectors, from `column` on."""
    per_page, group = in_elements(pages[0], PAGE_SIZE // NUM_GROUPS), opaque(group_index())
    for turn in unrolled(range(4 * per_page)):
        page, slot = _values(pages, key + turn // per_page * PAGE_SIZE), group + turn % per_page * NUM_GROUPS
        for vector in unrolled(range(4)):
            fetched[4 * turn + vector] = _load(page, slot * pages[4] + column + vector * LANES)


@inline
def fetch_long_values(fetched: Any, pages: Pages, key: int, column: int) -> None:
    """One vector of columns for a long block. A row is four consecutive elements of each column."""
    per_page, group = in_elements(pages[0], PAGE_SIZE // 4), opaque(group_index())
    for turn in unrolled(range(4 * per_page // 2)):
        row = group + turn * NUM_GROUPS
        page = _values(pages, key + row // per_page * PAGE_SIZE)
        for index in unrolled(range(4)):
            fetched[4 * turn + index] = _load(page, (row % per_page * 4 + index) * pages[4] + column)


@inline
def put_fetched(stage: Floats, fetched: Any, cache: Weights, are_latent_keys: bool) -> None:
    """All threads must have finished with the stage before."""
    group = opaque(group_index())
    row, column = (lane_index(), group) if are_latent_keys else (group, lane_index())
    to_odd_turn = 4 * NUM_GROUPS if are_latent_keys else NUM_GROUPS * ROW_FLOATS
    for turn in unrolled(range(_TURNS)):
        target = stage + ((row + turn // 2 * LANES) * ROW_FLOATS + 4 * column + turn % 2 * to_odd_turn)
        at = 4 * turn
        put_elements(cache, target, fetched[at], fetched[at + 1], fetched[at + 2], fetched[at + 3])
