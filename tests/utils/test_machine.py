"""The choice of threads and cores, on machines that exist only as sysfs trees."""

import functools
import os

import pytest

from sametoken.utils import machine, topology
from sametoken.utils.topology import ANYWHERE

FIRST_NODE, SECOND_NODE = frozenset({0, 1, 2, 3, 8, 9, 10, 11}), frozenset({4, 5, 6, 7, 12, 13, 14, 15})
TWO_NODES = {
    "siblings": [f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)],
    "files": {"system/node/node0/cpulist": "0-3,8-11", "system/node/node1/cpulist": "4-7,12-15"},
}


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    def pretend(siblings, files=(), capacities=(), allowed=None, running_on=0):
        files = dict(files)
        files |= {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": each for cpu, each in enumerate(siblings)}
        files |= {f"system/cpu/cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(len(siblings))), raising=False)
        monkeypatch.setattr(topology, "current_cpu", lambda: running_on)

    monkeypatch.setattr(topology, "_DEVICES", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_first_cpu", functools.cache(machine._first_cpu.__wrapped__))
    return pretend


def test_like_cores_on_one_node_get_a_thread_each_that_runs_anywhere(pretend):
    pretend(TWO_NODES["siblings"])
    assert machine.thread_affinities() == [ANYWHERE] * 8


def test_the_default_team_keeps_to_the_node_that_the_process_first_ran_on(pretend):
    pretend(**TWO_NODES, running_on=13)
    assert machine.thread_affinities() == [SECOND_NODE] * 4
    pretend(**TWO_NODES, running_on=0)
    assert machine.thread_affinities() == [SECOND_NODE] * 4
    assert machine.num_cores() == 8


def test_the_node_with_the_most_allowed_cores_wins(pretend):
    pretend(**TWO_NODES, allowed={0, 8, 4, 5})
    assert machine.thread_affinities() == [{4, 5}] * 2


def test_a_given_number_is_spread_over_the_nodes_only_if_one_cannot_hold_it(pretend):
    pretend(**TWO_NODES)
    assert machine.thread_affinities(4) == [ANYWHERE] * 4
    assert machine.thread_affinities(6) == [FIRST_NODE] * 3 + [SECOND_NODE] * 3
    assert machine.thread_affinities(20) == [FIRST_NODE] * 10 + [SECOND_NODE] * 10


def test_a_given_number_takes_no_more_nodes_than_it_needs(pretend):
    pretend(range(8), {f"system/node/node{n}/cpulist": f"{2 * n}-{2 * n + 1}" for n in range(4)})
    assert machine.thread_affinities(3) == [{0, 1}, {0, 1}, {2, 3}]


def test_a_container_with_a_small_quota_runs_anywhere(pretend):
    pretend(TWO_NODES["siblings"], {**TWO_NODES["files"], "cpu.max": "150000 100000"})
    assert machine.thread_affinities() == [ANYWHERE] * 2


def test_intels_efficient_cores_are_left_out(pretend):
    pretend(["0-1", "0-1", "2-3", "2-3", 4, 5, 6, 7], {"cpu_core/cpus": "0-3"})
    assert machine.thread_affinities() == [{0, 1, 2, 3}] * 2


def test_efficient_cores_are_used_if_they_are_nearly_all(pretend):
    pretend(["0-1", "0-1", "2-3", "2-3", *range(4, 12)], {"cpu_core/cpus": "0-3"})
    assert machine.thread_affinities() == [ANYWHERE] * 10


def test_arms_little_cores_are_left_out_and_its_middle_ones_are_not(pretend):
    pretend(range(8), capacities=[400] * 4 + [870] * 3 + [1024])
    assert machine.thread_affinities() == [{4, 5, 6, 7}] * 4


@pytest.mark.parametrize("siblings", [[], ["", "?"]])
def test_without_a_usable_sysfs_the_cores_are_only_counted(pretend, monkeypatch, siblings):
    pretend(siblings, allowed=range(6))
    monkeypatch.setattr(topology.psutil, "cpu_count", lambda logical: 4)
    assert machine.thread_affinities() == [ANYWHERE] * 4
    monkeypatch.setattr(topology, "_num_apple_performance_cores", lambda: 2)
    assert machine.thread_affinities() == [ANYWHERE] * 2
