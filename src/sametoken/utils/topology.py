"""The physical cores that this process may use, and how a thread is kept to some of them."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil

Cpus: TypeAlias = frozenset[int]
ANYWHERE: Cpus = frozenset()

_DEVICES = Path("/sys/devices")
_FAST_CAPACITY = 2 / 3  # of the highest. Cores of one kind differ a little, and a middle kind is worth having


class Core(NamedTuple):
    is_fast: bool
    node: int = 0
    cpus: Cpus = ANYWHERE  # its hardware threads. Only Linux names them


def cores() -> list[Core]:
    if found := _linux_cores():
        return found
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    count = min(count, len(_allowed_cpus()) or count)
    num_fast = _num_apple_performance_cores() or count
    return [Core(index < num_fast) for index in range(count)]


def current_cpu() -> int:
    """The CPU that the calling thread runs on. It needs Linux."""
    return _sched_getcpu()()


@contextlib.contextmanager
def confined(cpus: Cpus) -> Iterator[None]:
    """Keeps the calling thread to those of the `cpus` that it may use, if there are any and the system agrees."""
    previous = _allowed_cpus()
    _allow(previous & cpus)
    try:
        yield
    finally:
        _allow(previous if cpus else ANYWHERE)


def _allowed_cpus() -> Cpus:
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ANYWHERE


def _allow(cpus: Cpus) -> None:
    if cpus and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)


@functools.cache
def _sched_getcpu() -> Callable[[], int]:
    return ctypes.PyDLL(None).sched_getcpu  # PyDLL keeps the GIL


def _linux_cores() -> list[Core]:
    """Empty if there is no sysfs, or it does not describe every allowed CPU."""
    allowed = _allowed_cpus()
    folders = {cpu: _DEVICES / f"system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    siblings = {cpu: _cpu_list(folder / "topology/thread_siblings_list") for cpu, folder in folders.items()}
    if not allowed or not all(cpu in siblings[cpu] for cpu in allowed):
        return []
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in _DEVICES.glob("system/node/node[0-9]*")
        for cpu in _cpu_list(folder / "cpulist")
    }
    fast = _cpu_list(_DEVICES / "cpu_core/cpus")  # only Intel's hybrid CPUs have it
    if not fast:
        capacities = {cpu: int(read_system_file(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
        least = _FAST_CAPACITY * max(capacities.values())
        fast = frozenset(cpu for cpu in allowed if capacities[cpu] >= least)
    return list(dict.fromkeys(Core(cpu in fast, nodes.get(cpu, 0), siblings[cpu] & allowed) for cpu in folders))


def _num_apple_performance_cores() -> int:
    count, size = ctypes.c_int(0), ctypes.c_size_t(4)
    if sys.platform == "darwin":
        name, no_new_value = b"hw.perflevel0.physicalcpu", (None, ctypes.c_size_t(0))
        ctypes.CDLL(None).sysctlbyname(name, ctypes.pointer(count), ctypes.pointer(size), *no_new_value)
    return count.value


def _cpu_list(path: Path) -> Cpus:
    """Such as `0-3,8`."""
    runs = [run.split("-") for run in read_system_file(path).split(",") if run]
    with contextlib.suppress(ValueError):
        return frozenset(cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1))
    return frozenset()


def read_system_file(path: Path) -> str:
    """Empty if this system does not have it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
