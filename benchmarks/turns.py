"""The one way that benchmarks take turns, and the process that each engine runs in."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")

_engine: Any = None  # in a worker, the engine that it holds


def take_turns(sides: Sequence[Callable[[], Result]], repeats: int, pause_seconds: float = 0.03) -> list[list[Result]]:
    """Calls every side once in each round, and returns each side's results.

    A shared machine's speed drifts, so a slow spell must fall on all sides. The order reverses every round.
    The pause lets the threads of the side that ran last stop spinning.
    """
    results: list[list[Result]] = [[] for _ in sides]
    order = list(zip(sides, results, strict=True))
    for _ in range(repeats):
        for side, own_results in order:
            time.sleep(pause_seconds)
            own_results.append(side())
        order.reverse()
    return results


def verdict(bar: str, is_met: bool) -> str:
    """The words that follow a printed figure which has a bar."""
    return f"[bar: {bar}, {'met' if is_met else 'MISSED'}]"


class Worker:
    """An engine in a new process, so that it shares no threads, allocator or imports with another."""

    def __init__(self, make_engine: Callable[[], Any], source: str | None = None) -> None:
        """`source` is a folder to import sametoken from, in place of this checkout."""
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self._process.submit(_start, make_engine, source).result()
        except BaseException:
            self._process.shutdown()
            raise

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `function(engine, *arguments)` in the worker."""
        return self._process.submit(_call, function, *arguments).result()

    def close(self) -> None:
        with self._process, contextlib.suppress(RuntimeError):  # the process may have died
            self._process.submit(_close).result()


def _start(make_engine: Callable[[], Any], source: str | None) -> None:
    global _engine
    if source:
        sys.path.insert(0, source)
        if not str(imported := importlib.import_module("sametoken").__file__).startswith(source):
            raise RuntimeError(f"sametoken came from {imported}. No module of the harness may import it at its top")
    os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1"}
    _engine = make_engine()


def _call(function: Callable[..., Result], *arguments: Any) -> Result:
    return function(_engine, *arguments)


def _close() -> None:
    _engine.close()
