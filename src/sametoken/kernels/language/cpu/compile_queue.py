"""Compiles kernels in the background, on several cores.

A kernel that is not in the code cache gets an address at once: that of a jump through a slot, which is filled when its
code is ready. So a whole program can be written down before anything waits.

A job has two steps. Numba *translates* the kernel to LLVM IR in this process, one kernel at a time. LLVM then
*generates* machine code in a worker process, or here if that fails. There is a thread for each core that may be used,
and each takes one step at a time.
"""

import atexit
import contextlib
import ctypes
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ....utils import machine, progress
from ... import code_cache
from . import linker, machine_code
from .worker import Worker

_BAR_DELAY_SECONDS = 0.2
_log = logging.getLogger("sametoken")


@dataclass(eq=False)
class Job:
    name: str
    symbol: str
    translate: Callable[[], machine_code.Source]
    size: int  # compared with other jobs'
    slot: ctypes.c_void_p = field(default_factory=ctypes.c_void_p)  # the entry, once there is one
    jump: int = 0
    is_needed: bool = False  # or else only guessed
    is_taken: bool = False
    source: machine_code.Source | None = None
    error: Exception | None = None


class _Guessing(threading.local):
    is_on = False


class CompileQueue:
    def __init__(self) -> None:
        self._guessing = _Guessing()
        self._jobs: dict[str, Job] = {}  # all that were ever asked for
        self._queue: list[Job] = []  # the unfinished ones. One that failed stays until a waiter has raised its error
        self._num_finished = 0  # since the queue was last empty
        self._max_threads = 1
        self._threads: set[threading.Thread] = set()
        self._workers: dict[threading.Thread, Worker] = {}
        self._workers_fail = self._is_exiting = False
        self._changed = threading.Condition()  # guards all of the above, and the linker
        self._compiling = threading.Lock()  # Numba or LLVM, in this process. It is taken before `_changed`

    def allow_cores(self, count: int) -> None:
        """Engines share the queue, so the largest number holds."""
        if count > self._max_threads:
            self._max_threads = max(self._max_threads, min(count, machine.num_cores()))

    def address(self, name: str, symbol: str, translate: Callable[[], machine_code.Source], size: int) -> int:
        """Before it is called, the jobs that are `pending` now must have been waited for."""
        if (job := self._jobs.get(name)) and job.slot.value:
            return job.slot.value
        with self._changed:
            job = self._jobs.setdefault(name, Job(name, symbol, translate, size))
            if not job.jump and not job.slot.value and (code := code_cache.read(name)):
                job.slot.value = linker.link(symbol, code)
            if job.slot.value:
                return job.slot.value
            job.jump = job.jump or linker.jump_through(job.slot)
            job.is_needed |= not self.is_guessing
            self._enqueue([job])
            return job.jump

    @property
    def is_guessing(self) -> bool:
        return self._guessing.is_on

    @contextlib.contextmanager
    def guessing(self) -> Iterator[None]:
        """Kernels that this thread names meanwhile are compiled after the others, and must not be called."""
        was_on, self._guessing.is_on = self._guessing.is_on, True
        try:
            yield
        finally:
            self._guessing.is_on = was_on

    def turn_to_compile(self) -> threading.Lock:
        """For whatever else uses Numba or LLVM, so that no fork comes in the middle of it."""
        return self._compiling

    @property
    def has_compiled(self) -> bool:
        """Whether any kernel so far was missing from the code cache."""
        with self._changed:
            return any(job.jump for job in self._jobs.values())

    def pending(self) -> list[Job]:
        with self._changed:
            return [job for job in self._queue if job.is_needed]

    def wait_for(self, jobs: Sequence[Job]) -> None:
        """Raises the error of one that cannot be compiled."""

        def are_done() -> bool:
            for job in jobs:
                if error := job.error:
                    job.error = None
                    self._queue.remove(job)
                    raise error
            self._enqueue(jobs)  # again, after a fork or a failure
            return all(job.slot.value for job in jobs)

        self._wait(are_done)

    def wait_until_idle(self) -> None:
        """Until the guessed kernels are compiled too, and no worker is left."""
        self.wait_for(self.pending())
        self._wait(lambda: not self._threads)

    def _wait(self, is_done: Callable[[], bool]) -> None:
        with self._changed:
            if self.is_guessing or is_done():
                return
            total, num_shown = 2 * (self._num_finished + len(self._queue)), self._num_steps_done()
        if not progress.is_terminal():
            code_cache.say_once("sametoken: compiling kernels for this CPU. Later runs reuse them.")
        with progress.progress_bar(total, "Compiling kernels for this CPU", num_shown, _BAR_DELAY_SECONDS) as advance:
            while True:
                with self._changed:
                    if is_done():
                        return
                    # There are no threads if the interpreter is exiting, or if the system allows no more.
                    if not (job := None if self._threads else self._take()):
                        self._changed.wait(1)  # on Windows, Ctrl-C does not interrupt it
                    amount = max(min(self._num_steps_done(), total) - num_shown, 0)
                advance(amount)
                num_shown += amount
                if job:
                    self._step(job)

    def _num_steps_done(self) -> int:
        return 2 * self._num_finished + sum(job.source is not None for job in self._queue)

    def _enqueue(self, jobs: Sequence[Job]) -> None:
        if not self._queue:
            self._num_finished, self._workers_fail = 0, False
        self._queue += [job for job in dict.fromkeys(jobs) if not job.slot.value and job not in self._queue]
        self._start_thread()

    def _start_thread(self) -> None:
        if not self._is_exiting and len(self._threads) < self._max_threads and self._choices():
            thread = threading.Thread(target=self._work, name="sametoken-compiler", daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads.add(thread)

    def _choices(self) -> list[Job]:
        is_translating = any(job.is_taken and not job.source for job in self._queue)
        return [job for job in self._queue if not job.is_taken and not job.error and (job.source or not is_translating)]

    def _take(self) -> Job | None:
        """Translating goes first, since it cannot be shared out. Small jobs go last, where they even out the end."""
        if job := max(self._choices(), key=lambda job: (job.is_needed, not job.source, job.size), default=None):
            job.is_taken = True
            self._start_thread()
        return job

    def _work(self) -> None:
        thread = threading.current_thread()
        if hasattr(signal, "SIGPIPE"):  # some programs let it kill them, and writing to a dead worker sends it
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        while True:
            with self._changed:
                # While a kernel is being translated, this thread's worker may soon be needed again.
                self._changed.wait_for(
                    lambda: self._is_exiting or self._choices() or all(job.source or job.error for job in self._queue)
                )
                if self._is_exiting or not (job := self._take()):
                    self._close_worker()
                    self._threads.discard(thread)
                    self._changed.notify_all()
                    return
            self._step(job)

    def _step(self, job: Job) -> None:
        try:
            if not (code := code_cache.read(job.name)):  # another process may have stored it by now
                if not job.source:
                    with self._compiling:
                        job.source = job.translate()
                elif code := self._generate(job.source):
                    code_cache.write(job.name, code)
            if code:
                with self._changed:
                    job.slot.value, job.source = linker.link(job.symbol, code), None
                    self._queue.remove(job)
                    self._num_finished += 1
        except Exception as error:
            with self._changed:
                job.source, job.error = None, error if job.is_needed else None
                if not job.is_needed:  # if it is needed after all, it will fail again
                    self._queue.remove(job)
        finally:
            with self._changed:
                job.is_taken = False
                self._changed.notify_all()

    def _generate(self, source: machine_code.Source) -> bytes | None:
        """Returns None if the interpreter's exit stopped it."""
        thread = threading.current_thread()
        try:
            with self._changed:
                is_shared = self._max_threads > 1 and len(self._queue) > 1 and thread in self._threads
                if is_shared and thread not in self._workers and not self._workers_fail and not self._is_exiting:
                    self._workers[thread] = Worker()
            if worker := self._workers.get(thread):
                return worker.object_code(source)
        except OSError as error:
            _log.debug("sametoken: compiling without workers: %s", error)
            with self._changed:
                self._workers_fail = True
                self._close_worker()
        with self._compiling:
            return None if self._is_exiting and thread in self._threads else machine_code.object_code(source)

    def _close_worker(self) -> None:
        if worker := self._workers.pop(threading.current_thread(), None):
            worker.close()

    def stop(self) -> None:
        """Before the interpreter exits, since LLVM's globals must not be destroyed under a thread that uses them."""
        with self._changed:
            self._is_exiting = True
            for worker in self._workers.values():
                worker.kill()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._threads)

    def before_fork(self) -> None:
        """A child must not inherit Numba or the linker in the middle of a change."""
        self._compiling.acquire()
        self._changed.acquire()

    def after_fork_in_parent(self) -> None:
        self._changed.release()
        self._compiling.release()

    def after_fork_in_child(self) -> None:
        """It has none of the threads or workers. It starts its own when it needs a kernel."""
        for worker in self._workers.values():
            worker.disown()
        for job in self._queue:
            job.is_taken = False
        self._threads, self._workers = set(), {}
        self._changed, self._compiling = threading.Condition(), threading.Lock()


QUEUE = CompileQueue()
atexit.register(QUEUE.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=QUEUE.before_fork, after_in_parent=QUEUE.after_fork_in_parent, after_in_child=QUEUE.after_fork_in_child
    )
