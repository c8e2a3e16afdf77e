"""Runs launches, one thread at a time, in an order that the seed picks. Numba compiles it.

A warp runs until all its lanes are at the block's barrier, before the next warp starts. Within a warp, the lanes that
were released last run first. So each runs as far ahead of the others as the kernel's barriers allow.

A function here returns the event of a fault, or zero.
"""

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from . import collectives, races
from .collectives import array_at, native
from .layout import BLOCK, LAUNCH, MAX_PENDING_COPIES, MAX_THREADS, POISON, THREAD, Event
from .layout import WARP_SIZE as WARP

_ALL_LANES = (1 << WARP) - 1


@intrinsic
def _call_kernel(typing_context, code, block, thread, frame, pages):
    def generate(context, builder, signature, arguments):
        function_type = ir.FunctionType(ir.IntType(64), [argument.type for argument in arguments[1:]])
        return builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), arguments[1:])

    return numba.int64(code, block, thread, frame, pages), generate


@native
def _random(block):
    """Returns 31 bits."""
    block.random = np.uint64(block.random) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return block.random >> 33 & 0x7FFF_FFFF


@native
def _fault(block, thread, event):
    block.culprit = thread.index
    return event.value


@native
def _make_ready(block, num_ready, members):
    """Pushes lanes on the stack in a random order, and returns its height."""
    random = _random(block)
    stride, first, flips = random | 1, random >> 5, random >> 10
    if members == 0xFFFF or members == 0xFFFF_0000:  # the usual masks
        for index in range(16):
            block.ready[np.uint64(num_ready + index)] = (first + stride * index ^ flips) & 15 | members >> 27 & 16
        return num_ready + 16
    for index in range(WARP):
        lane = (first + stride * index ^ flips) & WARP - 1
        block.ready[num_ready] = lane
        num_ready += members >> lane & 1
    return num_ready


@native
def _have_met(lanes, thread, members):
    """Whether waiting lanes wait for the same operation and mask. Only an aligned one must be at the same place."""
    compared = -1 if thread.event & 255 >= Event.LOAD_MATRIX.value else 0xFFFF
    for lane in range(WARP):
        other = lanes[lane]
        if members >> lane & 1 and ((other.event ^ thread.event) & compared or other.mask != thread.mask):
            return False
    return True


@native
def _carry_out(block, lanes, thread, members):
    event, variant = thread.event & 255, thread.event >> 8 & 255
    if event == Event.SHUFFLE.value:
        culprit = collectives.shuffle(lanes, members)
        if culprit >= 0:
            return _fault(block, lanes[culprit], Event.BAD_SOURCE_LANE)
    elif event == Event.VOTE.value:
        collectives.vote(lanes, members)
    elif event == Event.WARP_BARRIER.value:
        if block.finds_races:
            races.order_lanes(block, lanes, members)
    elif members != _ALL_LANES:
        return _fault(block, thread, Event.PARTIAL_WARP)
    elif event == Event.LOAD_MATRIX.value:
        collectives.load_matrix(lanes, variant)
    elif event == Event.MMA.value:
        collectives.matrix_multiply_add(block, lanes, variant)
    return 0


@native
def _run_thread(block, thread):
    """Runs a thread until it needs other threads, and returns why it stopped."""
    frame = block.frames + thread.index * block.frame_bytes
    while True:
        thread.event = _call_kernel(block.code, block, thread, frame, block.pages)
        event = thread.event & 255
        if not Event.LOAD.value <= event <= Event.WAIT_FOR_COPIES.value:
            return event
        if event <= Event.STORE.value:
            races.access(block, thread, thread.event >> 8 & 255, event == Event.STORE.value)
        elif event == Event.COMMIT_COPIES.value:
            thread.groups_committed += 1
        elif event == Event.WAIT_FOR_COPIES.value:
            collectives.finish_copies(block, thread, thread.event >> 8 & 255)
        elif thread.copies_started - thread.copies_done == MAX_PENDING_COPIES:
            return Event.TOO_MANY_COPIES.value
        else:
            collectives.start_copy(block, thread)


@native
def _run_warp(block, lanes, warp):
    """Runs until each lane has exited or is at the block's barrier."""
    alive, waiting = block.alive[warp], 0
    num_ready = _make_ready(block, 0, alive)
    unchecked = 0  # waiting lanes that another's exit may have released
    alike, their_event, their_mask = 0, 0, 0  # the latest arrivals, which saves most calls of _have_met
    while num_ready or waiting:
        if num_ready:
            num_ready -= 1
            lane = np.int64(block.ready[num_ready])
            thread = lanes[lane]
            event = _run_thread(block, thread)
            if event == Event.EXIT.value:
                alive &= ~(1 << lane)
                unchecked = waiting
                continue
            if event == Event.BARRIER.value:
                if block.barrier and block.barrier != thread.event:
                    return _fault(block, thread, Event.DIFFERENT_BARRIERS)
                block.barrier = thread.event
                continue
            if event >= Event.BAD_ACCESS.value:
                block.culprit = thread.index
                return event
            if not thread.mask >> lane & 1:
                return _fault(block, thread, Event.OUTSIDE_OWN_MASK)
            waiting |= 1 << lane
            if thread.event != their_event or thread.mask != their_mask:
                alike, their_event, their_mask = 0, thread.event, np.int64(thread.mask)
            alike |= 1 << lane
        else:
            lane, candidates = 0, unchecked & waiting
            while not (candidates or waiting) >> lane & 1:
                lane += 1
            thread = lanes[lane]
            if not candidates:
                return _fault(block, thread, Event.DEADLOCK)
            unchecked &= ~(1 << lane)
        members = np.int64(thread.mask) & alive
        if waiting & members == members and (alike & members == members or _have_met(lanes, thread, members)):
            fault = _carry_out(block, lanes, thread, members)
            if fault:
                return fault
            waiting &= ~members
            alike = 0
            num_ready = _make_ready(block, num_ready, members)
    block.alive[warp] = alive
    return 0


@native
def _run_block(block, threads, num_threads):
    for index in range((block.shared_bytes + 7) >> 3):
        block.shared[index] = POISON
    for index in range(num_threads):
        thread = threads[index]
        thread.resume = thread.copies_started = thread.copies_done = thread.groups_committed = 0
    num_warps = (num_threads + WARP - 1) // WARP
    for warp in range(num_warps):
        block.alive[warp] = (1 << min(num_threads - WARP * warp, WARP)) - 1
    block.turns_left, block.started_at = block.max_turns, races.tick(block)
    while True:
        block.barrier, block.synced_at = 0, races.tick(block)
        for warp in range(num_warps):
            other = _random(block) * (warp + 1) >> 31
            block.warp_order[warp] = block.warp_order[other]
            block.warp_order[other] = warp
        for index in range(num_warps):
            warp = block.warp_order[index]
            lanes = array_at(np.int64(threads.ctypes.data) + warp * WARP * threads.itemsize, WARP, THREAD)
            fault = _run_warp(block, lanes, warp)
            if fault:
                return fault
        if not block.barrier:
            return 0


@native
def _coprime(block, count):
    """Returns a random stride that visits each of `count` places once."""
    stride = _random(block) % count
    while True:
        a, b = count, stride
        while b:
            a, b = b, a % b
        if a == 1:
            return stride
        stride += 1


@native
def _run_launch(block, threads, launch):
    block.code, block.frame_bytes = array_at(launch.code, 1, np.int64)[0], launch.frame_bytes
    block.finds_races, block.launched_at = launch.finds_races, races.tick(block)
    block.parameters, block.tables = launch.parameters, launch.tables
    block.shared_bytes, block.dynamic_smem_size = launch.shared_bytes, launch.dynamic_shared_bytes
    for axis in range(3):
        block.nctaid[axis], block.ntid[axis] = launch.grid[axis], launch.block[axis]
    num_threads = 0
    for z in range(launch.block[2]):
        for y in range(launch.block[1]):
            for x in range(launch.block[0]):
                thread = threads[num_threads]
                thread.tid[0], thread.tid[1], thread.tid[2], thread.index = x, y, z, num_threads
                num_threads += 1
    width, height = launch.grid[0], launch.grid[1]
    num_blocks = width * height * launch.grid[2]
    place, stride = _random(block), _coprime(block, num_blocks)
    for _ in range(num_blocks):
        place = (place + stride) % num_blocks
        block.ctaid[0], block.ctaid[1], block.ctaid[2] = (
            place % width,
            place // width % height,
            place // width // height,
        )
        fault = _run_block(block, threads, num_threads)
        if fault:
            return fault
    return 0


def _run_launches(block_address, threads_address, launches_address, num_launches):
    block = array_at(block_address, 1, BLOCK)[0]
    threads = array_at(threads_address, MAX_THREADS, THREAD)
    launches = array_at(launches_address, num_launches, LAUNCH)
    for index in range(num_launches):
        block.launch = index
        fault = _run_launch(block, threads, launches[index])
        if fault:
            return fault
    return 0


def compile_to_llvm():
    """Returns the text of an LLVM module, and the name of `_run_launches` in it."""
    function = numba.cfunc(numba.int64(*[numba.int64] * 4), _nrt=False, error_model="numpy")(_run_launches)
    return function.inspect_llvm(), function.native_name
