"""How a GPU reads the one transfer of a step, which is a list of *messages*, one for each stage of the step's graph.

A stage starts with `open_message`, which copies the next message's header to a fixed place. Its other kernels find
their data and counts there. So the same graph serves any step, wherever its messages lie and however long they are.
"""

from ..language.compiler import Kernel
from ..language.cuda.clock import nanoseconds
from ..language.pointers import Floats, Longs, as_longs
from ..language.sharing import lane_share, shared_range, store_scalar
from ..language.vectors import LANES
from ..sampling_tasks import INPUT, OUTPUT, ints_at

HEADER_LONGS = 16
PATCHES, NUM_PATCHES, CLOCK = range(HEADER_LONGS - 3, HEADER_LONGS)
"""In a message, `INPUT` and `PATCHES` are offsets into the inbox, and `OUTPUT` and `CLOCK` into the outbox."""

NEXT_HEADER, OUTBOX = range(2)
"""The inbox starts with the offset of the next header, and the address of the outbox."""

NUM_CHUNKS, ROW_WORDS, SOURCE_BASE, TARGET_BASE = range(OUTPUT + 1, OUTPUT + 5)
"""The header of `copy_rows`. A base is `INPUT` or `OUTPUT` for offsets from there, and `ABSOLUTE` for addresses."""
ABSOLUTE = -1
CHUNK_WORDS = 4 * LANES


@Kernel
def open_message(start: int, stop: int, part: int, scratch: Floats, inbox_address: Longs, header: Longs) -> None:
    """It also notes the time, and fills in the tokens that earlier stages have sampled.

    A patch is the offset of such a token in the outbox, that of its place in the inbox, and a limit. A token that is
    not below the limit, or is an error, becomes 0.
    """
    inbox = inbox_address[0]
    position, outbox = as_longs(inbox)[NEXT_HEADER], as_longs(inbox)[OUTBOX]
    message = as_longs(inbox + position)
    for index in shared_range(lane_share(), 0, HEADER_LONGS, 1):
        store_scalar(header + index, message[index] + (inbox if index == INPUT else outbox if index == OUTPUT else 0))
    for index in shared_range(lane_share(), 0, message[NUM_PATCHES], 1):
        patch = as_longs(inbox + message[PATCHES]) + 3 * index
        token = as_longs(outbox + patch[0])[0]
        store_scalar(ints_at(inbox + patch[1]), token if 0 <= token < patch[2] else 0)
    for _ in shared_range(lane_share(), 0, 1, 1):
        store_scalar(as_longs(outbox + message[CLOCK]), nanoseconds())
    as_longs(inbox)[NEXT_HEADER] = position + 8 * HEADER_LONGS


@Kernel
def copy_rows(start: int, stop: int, part: int, scratch: Floats, header: Longs) -> None:
    """An item is a chunk of a row of 32-bit words. The input starts with each row's source and target."""
    width = header[ROW_WORDS]
    chunks_per_row = (width + CHUNK_WORDS - 1) // CHUNK_WORDS
    source_base = 0 if header[SOURCE_BASE] == ABSOLUTE else header[header[SOURCE_BASE]]
    target_base = 0 if header[TARGET_BASE] == ABSOLUTE else header[header[TARGET_BASE]]
    for item in range(start, stop):
        places, first = as_longs(header[INPUT]) + 2 * (item // chunks_per_row), item % chunks_per_row * CHUNK_WORDS
        source, target = ints_at(source_base + places[0]), ints_at(target_base + places[1])
        for index in shared_range(lane_share(), first, min(first + CHUNK_WORDS, width), 1):
            store_scalar(target + index, source[index])
