"""Loads and stores that turn a data race into poison. Numba compiles these into the scheduler.

Threads take turns, so some races give the right answer in every order: two blocks that add to one counter, or lanes
that take a shuffle for a barrier. Here each byte remembers its last writer. If no barrier or launch lies between that
write and another thread's access, a load gets poison, and a store of another value leaves poison. A race is no fault,
because a kernel may read past its own data and drop what it read. Atomics and fences order nothing here.
"""

import numpy as np

from .collectives import array_at, native
from .layout import BLOCK, LINE_SHIFT, MAX_THREADS, NUM_WRITES, POISON, WARP_SIZE, WRITE

_BLOCK_BYTES = BLOCK.itemsize


@native
def tick(block):
    """Returns a time that is later than every write so far."""
    block.time += 1
    return block.time


@native
def order_lanes(block, lanes, members):
    time = tick(block)
    for lane in range(WARP_SIZE):
        if members >> lane & 1:
            for other in range(WARP_SIZE):
                if members >> other & 1:
                    block.met_at[lanes[lane].index * WARP_SIZE + other] = time


@native
def _last_write(block, address):
    """Addresses share entries, so a write may be forgotten. That can hide a race, but cannot invent one."""
    return array_at(block.writes, NUM_WRITES, WRITE)[address + (address // NUM_WRITES) * 0x9E37_79C0 & NUM_WRITES - 1]


@native
def _races(block, thread, write, address):
    if write.address != address or write.time < block.launched_at:
        return False
    if write.time < block.started_at:  # Another block wrote it. Shared and local memory are new since then.
        is_shared = 0 <= address - np.int64(block.shared.ctypes.data) < _BLOCK_BYTES
        return not (is_shared or 0 <= address - block.frames < MAX_THREADS * block.frame_bytes)
    if write.time < block.synced_at or write.thread == thread.index:
        return False
    is_in_warp = write.thread // WARP_SIZE == thread.index // WARP_SIZE
    return not is_in_warp or write.time >= block.met_at[thread.index * WARP_SIZE + write.thread % WARP_SIZE]


@native
def access(block, thread, num_bytes, is_store):
    """Moves bytes between the thread's address and its results."""
    memory, data = array_at(thread.address, 16, np.uint8), array_at(np.int64(thread.results.ctypes.data), 16, np.uint8)
    for index in range(num_bytes):
        address = thread.address + index
        write = _last_write(block, address)
        races = _races(block, thread, write, address)
        if is_store and data[index] == memory[index]:
            if races:  # Several threads agree on the value, and each may read it back.
                write.time = 0
            continue
        value = data[index] if is_store else memory[index]
        if races:
            value = np.uint8(POISON >> 8 * (address & 1) & 255)
            block.race[0], block.race[1], block.race[2] = block.launch, write.line, thread.event >> LINE_SHIFT
        if is_store:
            memory[index] = value
            write.address, write.time = address, block.time
            write.thread, write.line = thread.index, thread.event >> LINE_SHIFT
        else:
            data[index] = value
