"""How much of the machine this process may use, inside a container too."""

import functools
import math
import os
import sys
from pathlib import Path

import platformdirs
import psutil

from . import topology
from .topology import ANYWHERE, Core, Cpus

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic for file pages that can be dropped: in cgroup v2, then in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)
_MIN_FAST_SHARE = 1 / 3  # of the cores. Beside fewer than that, the efficient ones have most of the arithmetic


def available_bytes(mapped_bytes: int = 0) -> int:
    """Without the `mapped_bytes` of files that must stay in memory, which Linux counts as available."""
    available = psutil.virtual_memory().available
    for limit_file, usage_file, stat_file, droppable_key in _MEMORY_FILES:
        limit, usage, stat = _words(limit_file), _words(usage_file), _words(stat_file)
        if limit and limit[0].isdigit() and usage:
            droppable = int(stat[stat.index(droppable_key) + 1]) if droppable_key in stat else 0
            available = min(available, int(limit[0]) - int(usage[0]) + droppable)
    available -= mapped_bytes if sys.platform == "linux" else 0
    return max(min(available, _unused_limit_bytes()), 0)


def _unused_limit_bytes() -> int:
    """What is left under `ulimit -v` and `ulimit -d`. Linux counts all of a mapping against them, touched or not."""
    if sys.platform != "linux":
        return sys.maxsize
    process = psutil.Process()
    usage = process.memory_info()
    limits = ((process.rlimit(psutil.RLIMIT_AS)[0], usage.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], usage.data))
    return min((limit - used for limit, used in limits if limit != psutil.RLIM_INFINITY), default=sys.maxsize)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def num_cores() -> int:
    """Physical ones, of every kind and node: a second thread on a core adds neither arithmetic nor bandwidth."""
    return _within_quota(len(topology.cores()))


def num_cpus() -> int:
    """How many threads can run at once."""
    return _within_quota(sum(len(core.cpus) for core in topology.cores()) or os.cpu_count() or 1)


def thread_affinities(num_threads: int | None = None) -> list[Cpus]:
    """Where each of an engine's threads may run. By default there is one for each performance core of one NUMA node.

    Under a smaller quota, or with a number that fits in one node, others may be sharing the machine, so the threads run
    anywhere. A larger number is spread over as few nodes as hold it, so that each thread stays beside its weights.
    """
    if num_threads == 1:
        return [ANYWHERE]
    every = topology.cores()
    if num_threads:
        nodes = _by_node(every)
        if len(nodes) == 1 or num_threads <= max(map(len, nodes)):
            return [ANYWHERE] * num_threads
        places = list[Cpus]()
        for node in nodes:
            places += [_cpus_of(node)] * len(node) if len(places) < num_threads else []
        return [places[thread * len(places) // num_threads] for thread in range(num_threads)]
    fast = [core for core in every if core.is_fast]
    nodes = _by_node(fast if len(fast) >= _MIN_FAST_SHARE * len(every) else every)
    home = max(nodes, key=lambda node: (len(node), len(nodes) > 1 and _first_cpu(os.getpid()) in _cpus_of(node)))
    count = _within_quota(len(home))
    return [_cpus_of(home) if count == len(home) < len(every) else ANYWHERE] * count


@functools.cache
def _first_cpu(process: int) -> int:
    """The system spreads processes over its nodes. Each then keeps to its own, since its weights are there."""
    return topology.current_cpu()


def _by_node(cores: list[Core]) -> list[list[Core]]:
    return [[core for core in cores if core.node == node] for node in sorted({core.node for core in cores})]


def _cpus_of(cores: list[Core]) -> Cpus:
    return frozenset(cpu for core in cores for cpu in core.cpus)


def _within_quota(num_threads: int) -> int:
    quota = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdigit():
        return min(num_threads, math.ceil(int(quota[0]) / int(quota[1])))
    return num_threads


def cache_folder() -> Path:
    return Path(os.environ.get("SAMETOKEN_CACHE_DIR") or platformdirs.user_cache_dir("sametoken", appauthor=False))


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _words(name: str) -> list[str]:
    return topology.read_system_file(_CGROUP / name).split()
