"""The threads that do a request's own work, off the event loop. Slow work has its own, so quick work never waits."""

import asyncio
import ctypes
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Lane = Literal["small", "large", "grammar", "large grammar"]

SMALL_BYTES, SMALL_VALUES = 1 << 16, 1 << 10  # of a body, and of a reply
# They also bound the memory that the work takes. Those for grammars mostly wait for a child process.
_THREADS: dict[Lane, int] = {"small": 4, "large": 2, "grammar": 64, "large grammar": 2}
_M_ARENA_MAX, _NUM_ARENAS = -8, 2  # glibc's name for the setting, and its value


def share_heaps() -> None:
    """Has the threads share two heaps. Call it before any has started.

    glibc would give each its own, which takes 64 MiB of address space and keeps freed memory from the other threads.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _NUM_ARENAS)


class Workers:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(count, f"sametoken-{lane}") for lane, count in _THREADS.items()}

    async def run(self, lane: Lane, function: Callable[..., T], *arguments: Any) -> T:
        """If the task is cancelled first, the work never starts."""
        return await asyncio.get_running_loop().run_in_executor(self._pools[lane], function, *arguments)
