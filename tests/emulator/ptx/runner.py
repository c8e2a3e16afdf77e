"""Hands launches to the native scheduler, and puts its faults into words."""

import contextlib
import ctypes
import functools
import threading
import time

import numpy as np

from . import layout, native
from .errors import Fault
from .layout import LINE_SHIFT, Event
from .memory import untouched_bytes

_MESSAGES = {
    Event.DIVISION_BY_ZERO: "it divides an integer by zero",
    Event.TRAP: "it reached a trap",
    Event.BAD_OPERAND: "an operand is out of range",
    Event.ENDLESS_LOOP: f"the block's loops have made {layout.MAX_LOOP_TURNS} turns, so one seems endless",
    Event.OUTSIDE_OWN_MASK: "its lane is not in its own mask, {mask:#010x}",
    Event.BAD_SOURCE_LANE: "it shuffles from lane {source}, which has exited, is missing or is outside {mask:#010x}",
    Event.PARTIAL_WARP: "an aligned instruction needs all 32 lanes, but some have exited or are missing",
    Event.DIFFERENT_BARRIERS: "another thread of the block waits at a different barrier, on line {barrier}",
    Event.DEADLOCK: "deadlock, since the lanes of {mask:#010x} do not reach this together with one mask. {lanes}",
    Event.TOO_MANY_COPIES: f"it has more than {layout.MAX_PENDING_COPIES} copies pending, the emulator's limit",
    Event.BAD_ACCESS: "the address {address:#x} is misaligned or out of bounds: {place}",
}


class _Workspace(threading.local):
    """The scheduler's memory. Each host thread has its own."""

    def __init__(self):
        self.block = untouched_bytes(layout.BLOCK.itemsize).view(layout.BLOCK)
        self.threads = untouched_bytes(layout.MAX_THREADS * layout.THREAD.itemsize).view(layout.THREAD)
        self.copies = untouched_bytes(layout.MAX_THREADS * layout.MAX_PENDING_COPIES * layout.COPY.itemsize)
        self.writes = untouched_bytes(layout.NUM_WRITES * layout.WRITE.itemsize)
        self.block["copies"], self.block["writes"] = self.copies.ctypes.data, self.writes.ctypes.data
        self.race = self.block["race"][0]
        self.addresses = self.block.ctypes.data, self.threads.ctypes.data
        self.frames = np.empty(0, np.uint8)

    def make_room(self, frame_bytes):
        if len(self.frames) < layout.MAX_THREADS * frame_bytes:
            self.frames = untouched_bytes(layout.MAX_THREADS * frame_bytes)
            self.block["frames"] = self.frames.ctypes.data


_workspace = _Workspace()
_libc = ctypes.CDLL(None)


def run(launches, memory, seed):
    """Runs launches in order, without the GIL. The seed picks the order of blocks, warps and lanes."""
    frame_bytes = 0
    for launch in launches:
        function = launch.function
        function.num_launches += 1
        frame_bytes = max(frame_bytes, function.frame_bytes)
        for address, table in function.tables:
            memory.map(address, table)
    _workspace.make_room(frame_bytes)
    block = _workspace.block[0]
    block["pages"], block["random"] = memory.pages_address, (seed + 1) * 0x9E37_79B9_7F4A_7C15 % (1 << 63)
    block["max_turns"] = layout.MAX_LOOP_TURNS
    records = b"".join([launch.record for launch in launches])
    scheduler, race, start = _scheduler(), _workspace.race, time.thread_time()
    race[1] = 0
    with _default_float_environment():
        fault = scheduler(*_workspace.addresses, records, len(launches))
    seconds = time.thread_time() - start
    for launch in launches:
        launch.function.count_time(seconds / len(launches))
    if race[1]:
        launches[race[0]].function.races.add((int(race[1]), int(race[2])))
    if fault:
        raise Fault(_describe(Event(fault), launches[block["launch"]].function, block, memory))


@functools.cache
def _scheduler():
    def build():
        from .scheduler import compile_to_llvm  # Numba is slow to import.

        text, symbol = compile_to_llvm()
        return native.compile_object(text, 2), symbol

    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, ctypes.c_char_p, ctypes.c_int64)
    return signature(native.link(*native.cached(native.key_of("the scheduler"), build)))


@contextlib.contextmanager
def _default_float_environment():
    """Turns off flushing to zero and directed rounding, which another library may have turned on in this thread."""
    saved = ctypes.create_string_buffer(64)
    _libc.fegetenv(saved)
    _libc.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
    try:
        yield
    finally:
        _libc.fesetenv(saved)


def _describe(fault, function, block, memory):
    index = int(block["culprit"])
    thread = _workspace.threads[index]
    line, address = int(thread["event"]) >> LINE_SHIFT, int(thread["address"]) % (1 << 64)
    text = " ".join(function.ptx.split("\n")[line - 1].split())
    first = index - index % layout.WARP_SIZE
    warp = _workspace.threads[first : min(first + layout.WARP_SIZE, int(block["ntid"].prod()))]
    problem = _MESSAGES[fault].format(
        mask=thread["mask"],
        source=thread["operands"][1],
        barrier=block["barrier"] >> LINE_SHIFT,
        lanes=_describe_lanes(warp),
        address=address,
        place=_describe_address(address, function, block, memory),
    )
    races = f" These pairs of lines have raced: {sorted(function.races)}." if function.races else ""
    where = f"thread {tuple(thread['tid'].tolist())} of block {tuple(block['ctaid'].tolist())}"
    return f"{function.name}, line {line} (`{text}`), {where}: {problem}.{races}"


def _describe_lanes(warp):
    places = {}
    for lane, thread in enumerate(warp):
        event = Event(thread["event"] & 255)
        place = "have exited" if event == Event.EXIT else f"wait on line {thread['event'] >> LINE_SHIFT}"
        place += f" with mask {thread['mask']:#010x}" if Event.WARP_BARRIER <= event <= Event.MMA else ""
        places[place] = places.get(place, 0) | 1 << lane
    return "; ".join(f"Lanes {lanes:#010x} {place}" for place, lanes in places.items()).replace("; L", "; l")


def _describe_address(address, function, block, memory):
    sizes = (
        f"the block has {block['shared_bytes']} bytes of shared memory, and a thread {function.local_bytes} of local"
    )
    for window in (0, *layout.WINDOWS.values()):
        if 0 <= address - window < 1 << 32:
            return f"that is offset {address - window - layout.SPACE_START} unless it is global; {sizes}"
    return memory.describe(address)
