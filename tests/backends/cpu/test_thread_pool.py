import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from sametoken.backends.cpu.first_touch import SharedArena
from sametoken.backends.cpu.program import Program
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.steps import Count, Step
from sametoken.kernels import rowwise
from sametoken.utils import machine, topology

WIDTH = 256
needs_two_cpus = pytest.mark.skipif(len(topology._allowed_cpus()) < 2, reason="it needs Linux and two CPUs")


def chained_sums(counts):
    """Each step adds rows of `ones` to as many of `totals`, in place, so a task that is lost or repeated shows."""
    totals, ones = np.zeros((max(counts), WIDTH), np.float32), np.ones(WIDTH, np.float32)
    arguments = (totals, WIDTH, ones, 0, totals, WIDTH, WIDTH)
    return totals, Program([Step(rowwise.add, arguments, Count(count)) for count in counts])


@pytest.mark.parametrize("num_threads", [1, 2, 3, 16, 64])
def test_every_task_runs_once(num_threads):
    counts = [0, 1, 2, 63, 64, 65, *np.random.default_rng(0).integers(0, 300, 200)]
    totals, program = chained_sums(counts)
    with contextlib.closing(ThreadPool(num_threads)) as pool:
        for _ in range(30):
            pool.run(program)
    expected = [30 * sum(count > row for count in counts) for row in range(len(totals))]
    assert (totals == np.c_[expected]).all()


def test_threads_that_share_a_pool_take_turns():
    jobs = [chained_sums([200] * 50) for _ in range(4)]
    with contextlib.closing(ThreadPool(2)) as pool, ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(lambda job: [pool.run(job[1]) for _ in range(50)], jobs))
    assert all((totals == 50 * 50).all() for totals, _ in jobs)


def test_the_leader_does_the_work_of_helpers_that_never_come(monkeypatch):
    monkeypatch.setattr(ThreadPool, "_help", lambda *_: None)
    totals, program = chained_sums([100, 100])
    with contextlib.closing(ThreadPool(16)) as pool:
        pool.run(program)
    assert (totals == 2).all()


@needs_two_cpus
def test_helpers_keep_to_their_cpus_and_the_caller_only_while_it_leads(monkeypatch):
    allowed, seen = os.sched_getaffinity(0), []
    team = [frozenset({min(allowed)}), frozenset({max(allowed)})]
    monkeypatch.setattr(machine, "thread_affinities", lambda _: team)
    monkeypatch.setattr(topology, "current_cpu", lambda: max(allowed))
    with contextlib.closing(ThreadPool()) as pool:
        pool._lead = lambda *_: seen.append(os.sched_getaffinity(0))
        pool.run(chained_sums([1])[1])
        ((helper, _),), deadline = pool._helpers, time.monotonic() + 10
        while os.sched_getaffinity(helper.native_id) == allowed and time.monotonic() < deadline:
            time.sleep(0.01)
        assert [*seen, os.sched_getaffinity(helper.native_id)] == team
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("heights", [(), (1000, 1000)])
def test_a_large_matrix_is_resident_and_zero_before_it_is_filled(heights):
    with contextlib.closing(ThreadPool(3)) as pool:
        before = psutil.Process().memory_info().rss
        matrix = SharedArena(pool).take((63, 262147), np.int32, heights)
        assert psutil.Process().memory_info().rss - before > 0.9 * matrix.nbytes
    assert not matrix.any()
