"""The order in which a task goes through its part of a matrix product, whatever the type of the weights.

Rows are taken a *band* at a time. A few panels, the *streams*, take turns at a *chunk* of their inputs, and the band's
tiles take turns on each chunk. Meanwhile each tile fetches its share of a later chunk, so memory never idles. A chunk
may first be unpacked into the nearest cache, so that its tiles need not each do that.

Every output keeps its own chain, so none of this can change a bit. `tuning` measures which `Schedule` is fastest.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

from numpy.typing import DTypeLike

from ..constants import GROUP, PANEL
from ..language.compiler import Kernel
from ..language.cpu.threads import call_entry
from ..language.cpu.tiles import tile_caller
from ..language.pointers import Address, Floats, Longs, PointerType, as_address, cast_like, plus_bytes, store_longs
from ..language.primitive import inline
from ..language.vectors import LANES

LINE_BYTES = 64
ROWS_PER_TASK = 256

# A product's table has a row of these words for each range of rows, in ascending order.
MAX_ROWS, ENTRY, UNPACK_ENTRY, UNPACKER_MULTIPLIES = range(4)
TILE_ROWS, IS_EVEN, BAND, NUM_STREAMS, CHUNK, DISTANCE, LOG_PAGES = range(4, 11)
SCHEDULE_WORDS = LOG_PAGES + 1

MAX_UNPACKED_CHUNK = 512
_HEAD_WORDS = 2 * LANES  # of the scratch: the arguments of the kernel, and those of its unpacker
_UNPACKER_WORDS = LANES
SCRATCH_FLOATS = 2 * _HEAD_WORDS + MAX_UNPACKED_CHUNK * PANEL // 2

Fetch: TypeAlias = tuple[Any, int, int, Floats]
"""What a tile fetches: where it starts, its bytes for each group, the LOG_PAGES, and the next tile's inputs."""


class Staged(NamedTuple):
    """Inputs lie as [block of inputs][row][floats]."""

    block_inputs: int
    row_floats: int


class Method(NamedTuple):
    """A way to multiply by weights of some type.

    An `unpacker`'s items are inputs, and its scratch is its target. Its arguments are a panel, the side and the depth,
    and then the first tile's operands. Its part is that tile's number of rows.
    """

    kernel: Kernel  # for `run_schedule` to call
    group_bytes: int  # that it reads for a group of one panel
    tile_heights: tuple[int, ...]  # worth trying, the likeliest first. None if it keeps to an order of its own
    unpacker: Kernel | None = None
    unpacker_multiplies: bool = False  # whether it does the first tile as it goes, and so hides its own work


@Kernel
def run_schedule(
    start: int,
    stop: int,
    part: int,
    scratch: Longs,
    schedules: Longs,
    side: Address,
    panel_bytes: int,
    staged: Address,
    x_stride: int,
    weights: Address,
    depth: int,
    width: int,
    part_width: int,
    y: Address,
    stride: int,
) -> None:
    """Calls the kernel that is scheduled for this many rows. A part is `part_width` of the outputs.

    `depth` counts inputs. `side` is the address of whatever a type keeps outside its panels.
    """
    while schedules[MAX_ROWS] < stop - start:
        schedules = schedules + SCHEDULE_WORDS
    store_longs(scratch, (schedules, side, panel_bytes, staged, x_stride, weights, depth, width, part_width, y, stride))
    call_entry(schedules[ENTRY], start, stop, part, as_address(scratch), scratch)


@inline
def tile_rows(start: int, stop: int, tile: int, max_rows: int) -> tuple[int, int]:
    """A tile's first row and its number of rows, when the rows are shared evenly among as few tiles as can be."""
    num_tiles = (stop - start + max_rows - 1) // max_rows
    first, end = tile * (stop - start) // num_tiles, (tile + 1) * (stop - start) // num_tiles
    return start + first, end - first


def method(
    name: str,
    dtype: DTypeLike,
    multiply_tile: Callable[..., None],
    tile_heights: tuple[int, ...],
    max_wide_rows: int,
    inputs_layout: Staged,
    group_bytes: int,
) -> Method:
    """`multiply_tile(zeros, x, x_stride, panel, first, end, y, stride, fetch)` takes the inputs from `first` to `end`.

    Its `panel` is a pointer to `dtype`, the side and the depth. It reads `group_bytes` for each group of inputs.
    """
    with_tile, (block_inputs, row_floats) = tile_caller(max(tile_heights), max_wide_rows=max_wide_rows), inputs_layout

    def walk(
        start: int,
        stop: int,
        part: int,
        scratch: Longs,
        schedule: Longs,
        side: Longs,
        panel_bytes: int,
        staged: Floats,
        x_stride: int,
        weights: Any,
        depth: int,
        width: int,
        part_width: int,
        y: Floats,
        stride: int,
    ) -> None:
        unpack, distance = schedule[UNPACK_ENTRY], schedule[DISTANCE]
        num_streams, chunk = max(schedule[NUM_STREAMS], 1), max(schedule[CHUNK], 1)  # so that no `range` can raise
        low, high = part * part_width // PANEL, (min((part + 1) * part_width, width) + PANEL - 1) // PANEL
        stored_bytes = -(-panel_bytes * GROUP // depth)
        words, unpacked = scratch + _UNPACKER_WORDS, as_address(scratch + _HEAD_WORDS)
        for band in range(-(-(stop - start) // schedule[BAND])):
            top, band_rows = tile_rows(start, stop, band, schedule[BAND])
            num_tiles = -(-band_rows // schedule[TILE_ROWS])
            height, num_taller = divmod(band_rows, num_tiles) if schedule[IS_EVEN] else (schedule[TILE_ROWS], 0)
            share = -(-stored_bytes // num_tiles)
            for left in range(low, high, num_streams):
                right = min(left + num_streams, high)
                for first in range(0, depth, chunk):
                    end, inputs = min(first + chunk, depth), staged + first // block_inputs * x_stride
                    # Near its end, a stream fetches the start of the panel that will take its place.
                    later = (first + distance) // GROUP * stored_bytes
                    later += (first + distance >= depth) * (right - left - 1) * panel_bytes
                    for number in range(left, right):
                        panel = plus_bytes(weights, number * panel_bytes)
                        ahead, row = plus_bytes(panel, later), top
                        for tile in range(num_tiles):
                            num_rows = min(height + (tile < num_taller), top + band_rows - row)
                            x, out = inputs + row * row_floats, y + (row * stride + number * PANEL)
                            fetch = (ahead, share, schedule[LOG_PAGES], x + num_rows * row_floats)
                            if unpack and not tile:
                                store_longs(words, (panel, side, depth, x, x_stride, out, stride, *fetch))
                                call_entry(unpack, first, end, num_rows, unpacked, words)
                                panel = cast_like(weights, unpacked - first // GROUP * group_bytes)
                            if tile or not schedule[UNPACKER_MULTIPLIES]:
                                with_tile(
                                    num_rows,
                                    multiply_tile,
                                    (x, x_stride, (panel, side, depth), first, end, out, stride, fetch),
                                )
                            ahead, row = plus_bytes(ahead, (end - first) // GROUP * share), row + num_rows

    walk.__name__, walk.__annotations__["weights"] = name, Annotated[Any, PointerType(dtype)]
    return Method(Kernel(walk), group_bytes, tile_heights)
