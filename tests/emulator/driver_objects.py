"""What the stand-in's handles refer to. A GPU does no work until the host waits for it."""

import sys
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings.driver import CUresult

DEFAULT_SHARED_BYTES = 48 * 1024


class DriverError(Exception):
    """Ends a call with CUDA_ERROR_<name>."""

    def __init__(self, name, reason=""):
        super().__init__(reason)
        self.name, self.status = name, int(getattr(CUresult, f"CUDA_ERROR_{name}"))


def require(condition, reason, name="INVALID_VALUE"):
    if not condition:
        raise DriverError(name, reason)


@dataclass(eq=False)
class Gpu:
    """A GPU and its primary context. By default it is a small sm_86, so that grids stay small."""

    name: str = "Emulated GPU"
    capability: tuple[int, int] = (8, 6)
    num_multiprocessors: int = 4
    total_bytes: int = 4 * 10**9
    max_shared_bytes: int = 99 * 1024
    allocations: dict[int, int] = field(default_factory=dict, repr=False)  # the size at each address
    busy_streams: list["Stream"] = field(default_factory=list, repr=False)
    context: int = 0
    seconds: float = 0.0  # a clock that depends only on the work done
    error: str | None = None  # the name of a sticky one
    fault: str | None = None  # the emulator's message, if the work caused that error

    @property
    def used_bytes(self):
        return sum(self.allocations.values())

    def finish(self):
        while self.busy_streams:
            self.busy_streams[-1].run()

    def check(self):
        if self.error:
            raise DriverError(self.error)


@dataclass(eq=False)
class Work:
    """A kernel's launch, a copy or the like. `counts` is what it adds to the driver's counts when it is queued."""

    run: Callable[[], None]
    seconds: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)
    kernel: str | None = None


@dataclass(eq=False)
class Stream:
    gpu: Gpu
    queue: deque[Work] = field(default_factory=deque)

    def add(self, work):
        if not self.queue:
            self.gpu.busy_streams.append(self)
        self.queue.append(work)

    def run(self, until=lambda: False):
        """After a fault, the rest of the work is dropped."""
        gpu = self.gpu
        while self.queue and (gpu.error or not until()):
            work = self.queue.popleft()
            if not self.queue:
                gpu.busy_streams.remove(self)
            if gpu.error:
                continue
            gpu.seconds += work.seconds
            try:
                work.run()
            except BaseException as error:  # nothing can be raised through the C interface
                is_fault = type(error).__name__ in ("Fault", "DriverError")
                gpu.error = "ILLEGAL_ADDRESS" if is_fault else "LAUNCH_FAILED"
                gpu.fault = f"{work.kernel or 'a transfer'}: {error if is_fault else traceback.format_exc()}"
                print(f"emulated GPU: fault in {gpu.fault}", file=sys.stderr)


@dataclass(eq=False)
class Recording:
    """One use of an event."""

    stream: Stream
    seconds: float | None = None  # once the GPU has reached it
    num_polls: int = 0

    def reach(self):
        self.seconds = self.stream.gpu.seconds

    def wait(self):
        self.stream.run(until=lambda: self.seconds is not None)
        self.stream.gpu.check()


@dataclass(eq=False)
class Event:
    gpu: Gpu
    has_timing: bool
    recording: Recording | None = None


@dataclass(eq=False)
class Module:
    gpu: Gpu
    functions: dict[str, int]  # handles


@dataclass(eq=False)
class Function:
    gpu: Gpu
    name: str
    kernel: Any  # the emulator's
    max_dynamic_bytes: int


@dataclass(eq=False)
class Graph:
    gpu: Gpu
    nodes: dict[int, tuple[Work, set[int]]] = field(default_factory=dict)  # by handle, with their dependencies


@dataclass(eq=False)
class Executable:
    gpu: Gpu
    nodes: dict[int, tuple[Work, set[int]]]

    def in_any_order(self, random):
        """Yields the work in a random order among those that the dependencies allow."""
        missing = {node: len(earlier) for node, (_, earlier) in self.nodes.items()}
        followers = {node: [] for node in self.nodes}
        for node, (_, earlier) in self.nodes.items():
            for other in earlier:
                followers[other].append(node)
        ready = [node for node, count in missing.items() if not count]
        while ready:
            node = ready.pop(random.randrange(len(ready)))
            yield self.nodes[node][0]
            for follower in followers[node]:
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
