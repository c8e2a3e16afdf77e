"""The ways to run a product that the tuner chooses from. The first of each list is used until it has measured."""

from typing import NamedTuple

from ....kernels.constants import GROUP
from ....kernels.cpu.matmul import MAX_WIDE_ROWS
from ....kernels.cpu.walk import MAX_UNPACKED_CHUNK, ROWS_PER_TASK
from ....kernels.language.cpu.target import TILE_VECTORS
from ...matrices.matrix import Multiplier

RANGES = (1, 2, 4, 8, 12, 32, ROWS_PER_TASK)
"""The most rows in each range of a task's rows."""

_MAX_FEW_ROWS = 8  # up to here memory tends to set the pace, and beyond it the arithmetic
_WHOLE = 1 << 30
_DISTANCE_BYTES = (8192, 2048, 4096, 6144, 12288, 20480, 0)
_TURN_BYTES = 1024


class Schedule(NamedTuple):
    """How a task goes through its rows and weights. `kernels.walk` explains the terms."""

    method: int  # its place among the type's
    tile_rows: int
    is_even: bool  # whether the tiles share the rows evenly, or all but the last are full
    band: int
    num_streams: int
    chunk: int  # in inputs
    distance: int  # how many inputs ahead it fetches
    log_pages: int = 0  # with floats, the fetches of one stream may take turns among 2 or 4 pages of memory


class Split(NamedTuple):
    """How a product is cut into tasks. Narrow ones end closer together, and wide ones read their inputs less often."""

    tasks_per_thread: int
    max_part_width: int


SPLITS = (Split(8, 128), Split(4, 256), Split(16, 128), Split(32, 64))


def schedules(multiplier: Multiplier, num_rows: int) -> list[Schedule]:
    """For the range that ends at `num_rows`."""
    find = _for_few_rows if num_rows <= _MAX_FEW_ROWS else _for_many_rows
    own_orders = [
        Schedule(number, num_rows, True, ROWS_PER_TASK, 1, _WHOLE, 0)
        for number, method in enumerate(multiplier.methods)
        if not method.tile_heights and num_rows > 1
    ]
    return list(dict.fromkeys([*find(multiplier, num_rows), *own_orders]))


def _for_few_rows(multiplier: Multiplier, num_rows: int) -> list[Schedule]:
    """Every pattern of reads with the likeliest tiles, and three patterns with the others."""
    (method, tile_rows, is_even), *others = _tilings(multiplier, num_rows)
    usual = Schedule(method, tile_rows, is_even, ROWS_PER_TASK, 1, _short_chunk(multiplier), _inputs(multiplier, 8192))
    # Chunks are for weights that are read more than once: by several tiles, or by a narrow one for each half.
    is_read_once = tile_rows == num_rows and (not multiplier.is_integer or TILE_VECTORS == 2 or num_rows == 1)
    chunk = _WHOLE if is_read_once and not multiplier.methods[method].unpacker else usual.chunk
    reads = [usual._replace(chunk=chunk, distance=_inputs(multiplier, each)) for each in _DISTANCE_BYTES]
    if multiplier.is_integer:
        turn = _inputs(multiplier, _TURN_BYTES)
        streams = ((4, 2), (2, 4), (4, 4), (2, 2))
        in_streams = [usual._replace(num_streams=count, chunk=turn, distance=turns * turn) for count, turns in streams]
    else:
        in_streams = [usual._replace(distance=_inputs(multiplier, 4096), log_pages=each) for each in (2, 1)]
    further = usual._replace(distance=max(usual.distance, 2 * usual.chunk))
    retiled = [
        each._replace(method=method, tile_rows=tile_rows, is_even=is_even)
        for method, tile_rows, is_even in others
        for each in (further, further._replace(chunk=MAX_UNPACKED_CHUNK), in_streams[0])
    ]
    return [*reads, *in_streams, *retiled]


def _for_many_rows(multiplier: Multiplier, num_rows: int) -> list[Schedule]:
    short, distance = _short_chunk(multiplier), MAX_UNPACKED_CHUNK
    found = []
    for method, tile_rows, is_even in _tilings(multiplier, num_rows):
        usual = Schedule(method, tile_rows, is_even, ROWS_PER_TASK, 1, short, distance)
        found += [usual, usual._replace(chunk=MAX_UNPACKED_CHUNK), usual._replace(num_streams=4, distance=short)]
        if not multiplier.is_integer and not multiplier.methods[method].unpacker:
            found.append(usual._replace(band=tile_rows, chunk=_WHOLE, distance=short))
    return found


def _tilings(multiplier: Multiplier, num_rows: int) -> list[tuple[int, int, bool]]:
    """Methods with a height and a way to cut the rows, the likeliest first. Unpacking pays only with several tiles."""
    tilings: dict[tuple[int, int, bool], tuple[int, int, bool]] = {}
    for number, method in enumerate(multiplier.methods):
        heights = sorted(method.tile_heights, key=lambda height: not num_rows <= height)
        pays_alone = not number or not method.unpacker or (method.unpacker_multiplies and num_rows > MAX_WIDE_ROWS)
        for height in (min(each, num_rows) for each in heights if each < num_rows or pays_alone):
            num_tiles = -(-num_rows // height)
            tilings.setdefault((number, num_tiles, True), (number, height, True))
            if num_tiles == 2 and num_rows % height and not multiplier.is_integer:
                tilings[number, height, False] = number, height, False
    prefers_unpacking = num_rows > _MAX_FEW_ROWS
    return sorted(tilings.values(), key=lambda each: bool(multiplier.methods[each[0]].unpacker) != prefers_unpacking)


def _short_chunk(multiplier: Multiplier) -> int:
    """It stays in the nearest cache while tiles take turns on it."""
    return 256 if multiplier.is_integer else 128


def _inputs(multiplier: Multiplier, num_bytes: int) -> int:
    """About as many as a panel keeps in so many bytes."""
    return GROUP * -(-num_bytes // multiplier.methods[0].group_bytes)
