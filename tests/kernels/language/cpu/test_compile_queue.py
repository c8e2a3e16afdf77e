import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from sametoken.kernels import code_cache
from sametoken.kernels.language.compiler import Kernel
from sametoken.kernels.language.cpu import machine_code, worker
from sametoken.kernels.language.cpu.compile_queue import CompileQueue
from sametoken.kernels.language.pointers import Longs
from sametoken.utils import machine, progress

ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
NUMBERS = itertools.count(1)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="it forks or sends signals")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMETOKEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine, "num_cores", lambda: 3)
    code_cache.say_once.cache_clear()


@pytest.fixture
def queue():
    queue = CompileQueue()
    queue.allow_cores(2)
    yield queue
    queue.stop()


@pytest.fixture
def generated_here(monkeypatch):
    symbols, real = [], machine_code.object_code
    monkeypatch.setattr(machine_code, "object_code", lambda source: symbols.append(source.symbol) or real(source))
    return symbols


class Writer:
    """A new kernel, which writes a number of its own. It is translated only once `gate` is set."""

    def __init__(self, queue, gate=None, fault=None):
        self.number = number = next(NUMBERS)
        self._gate, self._fault, self.num_translations = gate, fault, 0

        def write(start: int, stop: int, part: int, scratch: Longs) -> None:
            scratch[0] = number + start

        write.__name__ = f"write_{number}"
        self._kernel = Kernel(write)
        self.ask(queue)

    def ask(self, queue):
        self.address = queue.address(self._kernel.name(), f"sametoken_{self._kernel.name()}", self._translate, 0)

    def _translate(self):
        assert not self._gate or self._gate.wait(60)
        self.num_translations += 1
        if self._fault:
            raise self._fault
        return self._kernel.source()

    def works(self):
        cell = np.zeros(1, np.int64)
        ENTRY(self.address)(100, 0, 0, cell.ctypes.data, 0)
        return cell[0] == self.number + 100


def compile_together(queue, count=3):
    gate = threading.Event()
    writers = [Writer(queue, gate) for _ in range(count)]
    gate.set()
    queue.wait_until_idle()
    return writers


def workers_of(process):
    return [child for child in process.children() if child.cmdline()[-1:] == [machine_code.__file__]]


def test_addresses_come_before_the_code_and_work_after_a_wait(queue, generated_here, caplog):
    writers = compile_together(queue)
    assert all(writer.works() for writer in writers)
    assert len(generated_here) < len(writers)
    assert workers_of(psutil.Process()) == []
    assert caplog.text.count("compiling kernels") == 1


def test_a_later_run_translates_nothing_and_says_nothing(queue, caplog):
    (writer,) = compile_together(queue, 1)
    caplog.clear()
    code_cache.say_once.cache_clear()
    writer.ask(later := CompileQueue())
    later.wait_until_idle()
    assert writer.works()
    assert (writer.num_translations, later.has_compiled, caplog.text) == (1, False, "")


def test_a_kernel_that_another_process_stores_meanwhile_is_not_compiled(queue):
    gate = threading.Event()
    first, second = Writer(queue, gate), Writer(queue)
    second._kernel.object_code()
    gate.set()
    queue.wait_until_idle()
    assert (first.num_translations, second.num_translations) == (1, 0)
    assert second.works()


@pytest.mark.parametrize(("threads", "expected"), [(1, 0), (2, 2), (64, 3)])
def test_there_are_no_more_workers_than_threads_or_cores(monkeypatch, threads, expected):
    workers, all_started = set(), threading.Event()

    def generate(self, source):
        workers.add(self)
        if len(workers) >= expected:
            all_started.set()
        assert all_started.wait(60)
        return real(self, source)

    real, queue = worker.Worker.object_code, CompileQueue()
    monkeypatch.setattr(worker.Worker, "object_code", generate)
    queue.allow_cores(threads)
    assert all(writer.works() for writer in compile_together(queue, 6))
    assert len(workers) == expected


def _program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


@needs_posix
@pytest.mark.parametrize("trouble", ["frozen", "embedded", "no executable", "little memory"])
def test_no_process_is_started_where_that_is_unsafe(queue, generated_here, monkeypatch, tmp_path, trouble):
    started = tmp_path / "started"
    program = _program(tmp_path, "uwsgi" if trouble == "embedded" else "python", f"touch '{started}'")
    monkeypatch.setattr(sys, "executable", None if trouble == "no executable" else program)
    monkeypatch.setattr(sys, "frozen", trouble == "frozen", raising=False)
    monkeypatch.setattr(machine, "available_bytes", lambda: 1 << (20 if trouble == "little memory" else 40))
    assert all(writer.works() for writer in compile_together(queue))
    assert (len(generated_here), started.exists()) == (3, False)


@needs_posix
@pytest.mark.parametrize(
    "text", [None, "exit 1", "head -c 9 >/dev/null; kill -9 $$", "echo Hello; exec cat >/dev/null"]
)
def test_a_worker_that_fails_costs_only_time(queue, generated_here, monkeypatch, tmp_path, text):
    monkeypatch.setattr(sys, "executable", _program(tmp_path, "python", text) if text else str(tmp_path / "python"))
    assert all(writer.works() for writer in compile_together(queue))
    assert len(generated_here) == 3


@needs_posix
def test_a_worker_that_hangs_is_stopped(queue, generated_here, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", _program(tmp_path, "python", "exec sleep 600"))
    monkeypatch.setattr(worker, "_MAX_SECONDS", 0.2)
    assert all(writer.works() for writer in compile_together(queue))
    assert len(generated_here) == 3


def test_kernels_work_though_they_cannot_be_stored(queue, tmp_path):
    (tmp_path / "kernels").write_text("a file where the folder should be")
    assert all(writer.works() for writer in compile_together(queue))


def test_the_waiter_compiles_if_no_thread_can_be_started(queue, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert all(writer.works() for writer in compile_together(queue))


def test_an_error_reaches_each_wait_for_that_kernel_and_no_other(queue):
    Writer(queue, fault=MemoryError())
    broken = queue.pending()
    for _ in range(2):
        with pytest.raises(MemoryError):
            queue.wait_for(broken)
    assert all(writer.works() for writer in compile_together(queue))


def test_guesses_go_last_and_are_not_waited_for_until_they_are_needed(queue):
    running, guessed = threading.Event(), threading.Event()
    first = Writer(queue, running)
    with queue.guessing():
        guess, _ = Writer(queue, guessed), Writer(queue, guessed, fault=ValueError())
    last = Writer(queue)
    running.set()
    queue.wait_for(queue.pending())
    assert first.works()
    assert (last.num_translations, guess.num_translations) == (1, 0)
    guess.ask(queue)
    guessed.set()
    queue.wait_until_idle()
    assert guess.works()


# It has no guard for `__main__`. It prints its workers once they have been given work.
SCRIPT = """
import os, signal, sys, threading, psutil
from sametoken.kernels import rowwise
from sametoken.kernels.language import compiler
from sametoken.kernels.language.cpu import worker
from sametoken.kernels.language.cpu.compile_queue import QUEUE
from sametoken.utils import machine

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it
machine.num_cores = lambda: 2
QUEUE.allow_cores(2)
busy, real = threading.Event(), worker.Worker.object_code
if sys.argv[1] != "finish":
    def stall(self, source):
        real(self, source)
        busy.set()
        self._process.wait()
        raise OSError
    worker.Worker.object_code = stall
with QUEUE._changed:
    for kernel in (rowwise.add, rowwise.scale, rowwise.gather):
        kernel.address()
if sys.argv[1] != "finish":
    busy.wait()
    print(*(child.pid for child in psutil.Process().children()), flush=True)
if sys.argv[1] == "fork" and not os.fork():
    worker.Worker.object_code = real
    compiler.wait_until_compiled()
    print("The child has its kernels", flush=True)
    sys.stdin.read()
    os._exit(0)
if sys.argv[1] != "exit":
    compiler.wait_until_compiled()
"""


def start(mode):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-c", SCRIPT, mode], text=True, start_new_session=True, **pipes)


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it."""
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        psutil.wait_procs([process], 0.1)
    return False


@needs_posix
@pytest.mark.parametrize("end", ["exit", "interrupt", "kill", "fork"])
def test_no_worker_outlives_its_parent(end):
    with start(end) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        assert pids
        workers = [each for each in psutil.process_iter() if each.pid in pids]
        if end == "fork":
            assert parent.stdout.readline() == "The child has its kernels\n"
        if end == "interrupt":
            os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        elif end != "exit":
            parent.kill()
        assert parent.wait(60) == {"exit": 0, "interrupt": -signal.SIGINT}.get(end, -signal.SIGKILL)
        assert all(map(has_ended, workers))


def test_two_processes_at_once_leave_one_whole_entry_for_each_kernel():
    with start("finish") as first, start("finish") as second:
        assert (first.wait(), second.wait()) == (0, 0)
    names = sorted(path.name for path in code_cache.folder().iterdir())
    assert names == ["add", "gather", "scale"]
    assert all(map(code_cache.read, names))


def test_a_terminal_gets_a_bar_that_fills_in_place_of_the_line(queue, monkeypatch, caplog):
    gate, totals, amounts = threading.Event(), [], []

    @contextlib.contextmanager
    def bar(total, *_):
        totals.append(total)
        gate.set()
        yield amounts.append

    monkeypatch.setattr(progress, "is_terminal", lambda: True)
    monkeypatch.setattr(progress, "progress_bar", bar)
    for _ in range(3):
        Writer(queue, gate)
    queue.wait_for(queue.pending())
    assert (totals, caplog.text) == ([6], "")
    assert 0 < sum(amounts) <= 6
