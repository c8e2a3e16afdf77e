"""The loops that threads run: a leader walks through a program, and helpers take tasks from its current step.

A step ends when its tasks are done, not when every thread has arrived. So a helper that is asleep, late or
descheduled between tasks holds up nobody.
"""

from ..simd.compiler import Kernel
from ..simd.pointers import Longs, as_longs
from ..simd.primitive import inline
from ..simd.threads import (
    atomic_add,
    atomic_read,
    atomic_write,
    call_entry,
    enter_ieee_mode,
    pause,
    restore_mode,
    yield_core,
)

# A program is a table of 64-bit words with one row for each step.
ENTRY, COUNT_ADDRESS, GRAIN, NUM_PARTS, ARGUMENTS = range(5)
STEP_WORDS = 28

# The board that a team shares. Words written by different threads are on different cache lines.
RUNNING, PROGRAM, NUM_STEPS, SCRATCH, SCRATCH_BYTES = range(5)
STEP, NUM_TASKS, UNCLAIMED = 16, 17, 18
UNFINISHED = 32
BOARD_WORDS = 48

_SPINS_BEFORE_YIELD = 256
_SPINS_BEFORE_SLEEP = 4096  # a few milliseconds: enough to bridge the Python between two programs


@inline
def _wait(num_spins: int) -> int:
    if num_spins < _SPINS_BEFORE_YIELD:
        pause()
    else:
        yield_core()
    return num_spins + 1


@inline
def _run_task(board: Longs, thread: int, step: Longs, task: int, num_tasks: int) -> None:
    count, num_blocks = as_longs(step[COUNT_ADDRESS])[0], num_tasks // step[NUM_PARTS]
    part, block = task // num_blocks, task % num_blocks
    start, stop = block * count // num_blocks, (block + 1) * count // num_blocks
    call_entry(step[ENTRY], start, stop, part, board[SCRATCH] + thread * board[SCRATCH_BYTES], step + ARGUMENTS)


@inline
def _claim_and_run(board: Longs, thread: int) -> bool:
    if atomic_read(board + UNCLAIMED) <= 0:
        return False
    unclaimed = atomic_add(board + UNCLAIMED, -1)
    if unclaimed <= 0:
        return False
    # Only a claim keeps the step from ending, so the step is read after it.
    _run_task(board, thread, as_longs(board[STEP]), board[NUM_TASKS] - unclaimed, board[NUM_TASKS])
    atomic_add(board + UNFINISHED, -1)
    return True


@Kernel
def lead(start: int, stop: int, thread: int, board: Longs) -> None:
    """Run the program on the board."""
    mode = enter_ieee_mode()
    for index in range(board[NUM_STEPS]):
        address = board[PROGRAM] + 8 * STEP_WORDS * index
        step = as_longs(address)
        num_tasks = (as_longs(step[COUNT_ADDRESS])[0] + step[GRAIN] - 1) // step[GRAIN] * step[NUM_PARTS]
        if num_tasks == 1:
            _run_task(board, thread, step, 0, 1)
            continue
        board[STEP], board[NUM_TASKS], board[UNFINISHED] = address, num_tasks, num_tasks
        atomic_write(board + UNCLAIMED, num_tasks)
        while _claim_and_run(board, thread):
            pass
        num_spins = 0
        while atomic_read(board + UNFINISHED) > 0:
            num_spins = _wait(num_spins)
    restore_mode(mode)


@Kernel
def assist(start: int, stop: int, thread: int, board: Longs) -> None:
    """Take tasks until no program has run for a while."""
    mode = enter_ieee_mode()
    num_spins = 0
    while num_spins < _SPINS_BEFORE_SLEEP or atomic_read(board + RUNNING):
        num_spins = 0 if _claim_and_run(board, thread) else _wait(num_spins)
    restore_mode(mode)
