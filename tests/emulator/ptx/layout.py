"""The records and numbers that translated kernels, the scheduler and Python share."""

import enum

import numpy as np

WARP_SIZE = 32
MAX_THREADS = 1024
MAX_STATIC_SHARED_BYTES = 48 << 10
MAX_SHARED_BYTES = 227 << 10  # on the largest device. The driver enforces its own device's limit
MAX_PARAMETER_BYTES = 4096
MAX_PENDING_COPIES = 512  # for each thread. Only the emulator has this limit
MAX_LOOP_TURNS = 1 << 31  # for each block, so that an endless loop ends

# A NaN as a float of any width, and a huge index as an integer.
POISON = 0x7FFF_7FFF_7FFF_7FFF

# No host maps these addresses, so host code that follows one crashes.
GLOBAL_START = 0xD0 << 48
WINDOWS = {"shared": 0xE0 << 48, "local": 0xE8 << 48, "param": 0xF0 << 48}  # where generic addresses see each space
SPACE_START = 1024  # the first valid address in each of those spaces
PAGE_BITS = 20
NUM_PAGES = 1 << 22


class Event(enum.IntEnum):
    """Why a thread stopped. A kernel returns `event | variant << 8 | place << 16 | line << LINE_SHIFT`."""

    EXIT = 0
    BARRIER = 1
    # What the scheduler does for one thread, at once.
    LOAD = 2
    STORE = 3
    COPY = 4
    COMMIT_COPIES = 5
    WAIT_FOR_COPIES = 6
    # Warp operations.
    WARP_BARRIER = 7
    SHUFFLE = 8
    VOTE = 9
    # Warp operations that all 32 lanes must reach at one place.
    LOAD_MATRIX = 10
    MMA = 11
    # Faults.
    BAD_ACCESS = 12
    DIVISION_BY_ZERO = 13
    TRAP = 14
    BAD_OPERAND = 15
    ENDLESS_LOOP = 16
    OUTSIDE_OWN_MASK = 17
    BAD_SOURCE_LANE = 18
    PARTIAL_WARP = 19
    DIFFERENT_BARRIERS = 20
    DEADLOCK = 21
    TOO_MANY_COPIES = 22


LINE_SHIFT = 40

# The bits of a variant.
MMA_A_SIGNED, MMA_B_SIGNED, MMA_K32, MMA_SATURATES = 1, 2, 4, 8
MATRIX_TRANSPOSED = 8  # the bits below it count the matrices


def _record(*fields):
    return np.dtype(list(fields), align=True)


# The allocation that a page of device addresses belongs to. All zero if there is none.
PAGE = _record(("start", "i8"), ("num_bytes", "i8"), ("host", "i8"), ("unused", "i8"))

LAUNCH = _record(
    ("code", "i8"),  # where the address of its code is, which changes if that is optimised
    ("finds_races", "i8"),
    ("grid", "i8", 3),
    ("block", "i8", 3),
    ("shared_bytes", "i8"),  # static and dynamic
    ("dynamic_shared_bytes", "i8"),
    ("frame_bytes", "i8"),  # for each thread: its local memory, then its registers
    ("parameters", "i8"),  # a host address
    ("tables", "i8"),  # the host address of the device addresses of the module's variables
)

THREAD = _record(
    ("event", "i8"),
    ("address", "i8"),  # of a bad access, or the host address that a copy reads
    ("resume", "u4"),  # where it goes on. Zero is the start
    ("mask", "u4"),
    ("operands", "u4", 10),
    ("results", "u4", 4),
    ("tid", "u4", 3),
    ("index", "u4"),  # in the block
    ("copies_started", "i8"),
    ("copies_done", "i8"),
    ("groups_committed", "i8"),
    ("unused", "i8", 1),
)

COPY = _record(("source", "i8"), ("group", "i8"), ("target", "i8"), ("num_bytes", "i4"), ("source_bytes", "i4"))

NUM_WRITES = 1 << 20
WRITE = _record(("address", "i8"), ("time", "i8"), ("thread", "i4"), ("line", "i4"))  # the last one to a byte

# The block that is running.
BLOCK = _record(
    ("ctaid", "u4", 3),
    ("nctaid", "u4", 3),
    ("ntid", "u4", 3),
    ("dynamic_smem_size", "u4"),
    ("shared_bytes", "i8"),
    ("parameters", "i8"),
    ("tables", "i8"),
    ("turns_left", "i8"),
    # The rest, up to `shared`, is the scheduler's own.
    ("code", "i8"),
    ("pages", "i8"),
    ("copies", "i8"),
    ("frames", "i8"),
    ("frame_bytes", "i8"),
    ("random", "i8"),
    ("max_turns", "i8"),
    ("launch", "i8"),
    ("barrier", "i8"),  # the event of the first thread that reached one
    ("culprit", "i8"),  # the thread of a fault
    ("alive", "i8", MAX_THREADS // WARP_SIZE),  # a mask for each warp
    ("warp_order", "i8", MAX_THREADS // WARP_SIZE),
    ("ready", "u1", 2 * WARP_SIZE),  # a stack of lanes
    ("matrix_a", "u4", 16 * 8),
    ("matrix_b", "u4", 8 * 8),
    # For races.py.
    ("finds_races", "i8"),
    ("writes", "i8"),
    ("race", "i8", 3),  # the last one's launch, the line that wrote, and the line that came after
    ("time", "i8"),
    ("launched_at", "i8"),
    ("started_at", "i8"),
    ("synced_at", "i8"),
    ("met_at", "i8", MAX_THREADS * WARP_SIZE),  # each thread's last warp barrier with each lane
    ("shared", "i8", MAX_SHARED_BYTES // 8),
)


def offset_of(record, field):
    return record.fields[field][1]


def round_up(number, multiple):
    return -(-number // multiple) * multiple
