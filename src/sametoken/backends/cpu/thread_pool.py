"""The threads that run programs."""

import contextlib
import ctypes
import os
import threading
from collections import defaultdict, deque

import numpy as np

from ...kernels.cpu import dispatch
from ...kernels.language.cpu.compile_queue import QUEUE
from ...utils import machine, topology
from ..steps import round_up
from .memory import address_of, allocate
from .program import Program

_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)  # ctypes releases the GIL during the call
_STAY = contextlib.nullcontext()


class ThreadPool:
    """The calling thread and `num_threads - 1` helpers."""

    def __init__(self, num_threads: int | None = None) -> None:
        self._affinities, self._first_process = machine.thread_affinities(num_threads), os.getpid()
        self.num_threads = len(self._affinities)
        QUEUE.allow_cores(self.num_threads)
        self._lead = _Entry(dispatch.lead.address())
        self._assist = _Entry(dispatch.assist.address())
        self._pending = QUEUE.pending()
        self._control = allocate(dispatch.QUEUES + self.num_threads * dispatch.LINE_WORDS, np.int64)
        self._control[dispatch.NUM_THREADS] = self.num_threads
        self._control_address = address_of(self._control)
        self._scratch = np.empty(0, np.float32)
        self._helpers: list[tuple[threading.Thread, threading.Event]] = []
        self._helpers_process: int | None = None
        self._asleep: deque[threading.Event] = deque()
        self._locks = defaultdict[int, threading.Lock](threading.Lock)  # by process, since a fork may copy a held one

    @property
    def is_dry(self) -> bool:
        """Whether this thread only wants to learn which kernels will be needed. Then `run` does nothing."""
        return QUEUE.is_guessing

    def prepare(self, program: Program) -> None:
        """Wait for any kernels that are still being compiled, so that the first `run` need not."""
        QUEUE.wait_for([*self._pending, *program.pending])
        if not self.is_dry:
            self._pending, program.pending = [], []

    def run(self, program: Program) -> None:
        """Threads that call it at the same time take turns."""
        if not self.is_dry:
            with self._locks[os.getpid()]:
                self._run(program)

    def close(self) -> None:
        """Stop the helpers. A later `run` starts new ones."""
        helpers, self._helpers, self._helpers_process = self._helpers, [], None
        for _, awake in helpers:
            awake.set()
        for thread, _ in helpers:
            if thread is not threading.current_thread():
                thread.join()

    def _run(self, program: Program) -> None:
        if self._pending or program.pending:
            self.prepare(program)
        control = self._control
        if self._helpers_process != os.getpid():  # the first run, or the first after a fork
            self._start_helpers()
        if program.scratch_floats * self.num_threads > len(self._scratch):
            floats_each = round_up(program.scratch_floats, 1024)
            self._scratch = allocate(floats_each * self.num_threads, np.float32)
            control[dispatch.SCRATCH], control[dispatch.SCRATCH_BYTES] = address_of(self._scratch), 4 * floats_each
        control[dispatch.PROGRAM], control[dispatch.NUM_STEPS] = program.address, len(program.table)
        try:
            control[dispatch.RUNNING] = 1
            while self._asleep:
                self._asleep[0].set()
                self._asleep.popleft()
            is_astray = self._affinities[0] and topology.current_cpu() not in self._affinities[0]
            # The thread may be the user's, so it is let go again. Once moved, it tends to stay.
            with topology.confined(self._affinities[0]) if is_astray else _STAY:
                self._lead(0, 0, 0, self._control_address, 0)
        finally:
            control[dispatch.RUNNING] = 0

    def _start_helpers(self) -> None:
        self._helpers, self._helpers_process, self._asleep = [], os.getpid(), deque()
        if self._helpers_process != self._first_process:  # forks would all crowd their parent's cores
            self._affinities = [topology.ANYWHERE] * self.num_threads
        for number in range(1, self.num_threads):
            awake = threading.Event()
            thread = threading.Thread(target=self._help, args=(number, awake), name="sametoken-helper", daemon=True)
            self._helpers.append((thread, awake))
            thread.start()

    def _help(self, number: int, awake: threading.Event) -> None:
        with topology.confined(self._affinities[number]):
            while self._helpers:
                self._asleep.append(awake)  # before it looks, or a run could start in between and not wake it
                if not self._control[dispatch.RUNNING]:
                    awake.wait()
                self._assist(0, 0, number, self._control_address, 0)
                awake.clear()
