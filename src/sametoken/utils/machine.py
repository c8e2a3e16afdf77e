"""How much of the machine this process may use, inside a container too."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the statistic for file pages that can be dropped: in cgroup v2, then in v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_cache"),
)


def available_bytes() -> int:
    available = psutil.virtual_memory().available
    for limit_file, usage_file, stat_file, droppable_key in _MEMORY_FILES:
        limit, usage, stat = _words(limit_file), _words(usage_file), _words(stat_file)
        if limit and limit[0].isdigit() and usage:
            droppable = int(stat[stat.index(droppable_key) + 1]) if droppable_key in stat else 0
            available = min(available, int(limit[0]) - int(usage[0]) + droppable)
    return max(available, 0)


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def default_num_threads() -> int:
    """One for each physical core: a second thread on a core adds neither arithmetic nor bandwidth."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _words("cpu.max") or _words("cpu/cpu.cfs_quota_us") + _words("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0].isdigit():
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _words(name: str) -> list[str]:
    try:
        return (_CGROUP / name).read_text().split()
    except OSError:
        return []
