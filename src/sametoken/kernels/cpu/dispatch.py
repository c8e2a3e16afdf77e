"""The loops that threads run: a leader walks through a program, and helpers take tasks from its current step.

A step ends when its tasks are done, not when every thread has arrived. So a helper that is asleep, late or
descheduled between tasks holds up nobody. Each thread starts on a run of consecutive tasks of its own, its *queue*,
which keeps its stream of weights unbroken, and then takes what the others have left.

Tasks are numbered on from step to step, and a queue is only the number after its last claimed task. So the leader
announces a step on one cache line and resets nothing, and a thread that still believes in an old step finds it all
claimed. A helper doubles its stride at each empty queue, so it looks at 6 of 64 when there is nothing to take. Only the
leader may look at them all, and only while the step is unfinished.
"""

from ..language.compiler import Kernel
from ..language.cpu.exchange import compare_exchange
from ..language.cpu.threads import (
    atomic_add,
    atomic_read,
    atomic_write,
    call_entry,
    enter_ieee_mode,
    pause,
    restore_mode,
    yield_core,
)
from ..language.pointers import Longs, as_longs
from ..language.primitive import inline

# A program is a table of 64-bit words with one row for each step.
ENTRY, COUNT_ADDRESS, GRAIN, NUM_PARTS, ARGUMENTS = range(5)
STEP_WORDS = 40

# The control block that a pool shares. Words written by different threads are on different cache lines.
NUM_THREADS, RUNNING, PROGRAM, NUM_STEPS, SCRATCH, SCRATCH_BYTES = range(6)
LINE_WORDS = 16
_FIRST, _END, _STEP, _COUNT, _NUM_BLOCKS = range(LINE_WORDS, LINE_WORDS + 5)  # of the current step
_NUM_DONE = 2 * LINE_WORDS
QUEUES = 3 * LINE_WORDS  # then a line for each thread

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
def _run_task(control: Longs, thread: int, step: Longs, task: int, count: int, num_blocks: int) -> None:
    part, block = task // num_blocks, task % num_blocks
    start, stop = block * count // num_blocks, (block + 1) * count // num_blocks
    call_entry(step[ENTRY], start, stop, part, control[SCRATCH] + thread * control[SCRATCH_BYTES], step + ARGUMENTS)


@inline
def _empty_queue(control: Longs, thread: int, owner: int, first: int, num_tasks: int) -> bool:
    """Returns whether it found a task."""
    queue, num_queues = control + (QUEUES + owner * LINE_WORDS), min(control[NUM_THREADS], num_tasks)
    start, stop = first + owner * num_tasks // num_queues, first + (owner + 1) * num_tasks // num_queues
    num_done, seen = 0, atomic_read(queue)
    while seen < stop:
        task = max(seen, start)
        if compare_exchange(queue, seen, task + 1) == seen:
            # Only a claim keeps the step from ending, so the step is read after it.
            _run_task(control, thread, as_longs(control[_STEP]), task - first, control[_COUNT], control[_NUM_BLOCKS])
            num_done += 1
        seen = atomic_read(queue)
    if num_done:
        atomic_add(control + _NUM_DONE, num_done)
    return num_done > 0


@Kernel
def lead(start: int, stop: int, thread: int, control: Longs) -> None:
    """Run the program that the control block names."""
    mode, end = enter_ieee_mode(), control[_END]
    for index in range(control[NUM_STEPS]):
        address = control[PROGRAM] + 8 * STEP_WORDS * index
        step = as_longs(address)
        count = as_longs(step[COUNT_ADDRESS])[0]
        num_blocks = (count + step[GRAIN] - 1) // step[GRAIN]
        num_tasks = num_blocks * step[NUM_PARTS]
        if num_tasks <= 1 or control[NUM_THREADS] == 1:
            for task in range(num_tasks):
                _run_task(control, thread, step, task, count, num_blocks)
            continue
        first, end = end, end + num_tasks
        control[_STEP], control[_COUNT], control[_NUM_BLOCKS] = address, count, num_blocks
        atomic_write(control + _FIRST, first)
        atomic_write(control + _END, end)
        _empty_queue(control, thread, 0, first, num_tasks)
        owner, num_spins = 1, 0
        while atomic_read(control + _NUM_DONE) < end:
            if owner < min(control[NUM_THREADS], num_tasks):
                _empty_queue(control, thread, owner, first, num_tasks)
                owner += 1
            else:
                num_spins = _wait(num_spins)
    restore_mode(mode)


@inline
def _help(control: Longs, thread: int, end: int) -> bool:
    """With the step that ends at task `end`. Returns whether it found a task."""
    first = atomic_read(control + _FIRST)
    num_queues = min(control[NUM_THREADS], end - first)  # none, if `first` is already a later step's
    distance, stride, has_worked = 0, 1, False
    while thread < num_queues and distance < num_queues and atomic_read(control + _END) == end:
        if _empty_queue(control, thread, (thread + distance) % num_queues, first, end - first):
            stride, has_worked = 1, True
        distance, stride = distance + stride, 2 * stride
    return has_worked


@Kernel
def assist(start: int, stop: int, thread: int, control: Longs) -> None:
    """Take tasks until no program has run for a while."""
    mode = enter_ieee_mode()
    num_spins = last_end = 0
    while num_spins < _SPINS_BEFORE_SLEEP or atomic_read(control + RUNNING):
        end = atomic_read(control + _END)
        if end == last_end:
            num_spins = _wait(num_spins)
        elif _help(control, thread, end):
            num_spins = 0
        last_end = end
    restore_mode(mode)
