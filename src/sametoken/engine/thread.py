"""Runs an engine on a thread of its own.

Callers only post messages and wait. So requests from many threads share batches, and Ctrl-C, which Python delivers to
the main thread, can never interrupt a step halfway.
"""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

from ..errors import SametokenError
from .engine import Engine
from .request import Request

T = TypeVar("T")

_log = logging.getLogger("sametoken")
CLOSED = "the model is closed"
_started: "weakref.WeakSet[EngineThread]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No thread may be running a kernel while the interpreter frees its code."""
    for each in list(_started):
        each.close()


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_closed = False
        self._start()
        _started.add(self)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, requests: Sequence[Request]) -> None:
        self._post(lambda: self._engine.submit(requests))

    def cancel(self, requests: Sequence[Request]) -> None:
        """It takes no lock, so the garbage collector may call it, on any thread."""
        self._inbox.put(lambda: self._engine.abort(requests, "the request was cancelled"))

    def call(self, function: Callable[[Engine], T], *, when_idle: bool = False) -> T:
        """Run a function between two steps, or once all earlier requests have ended, and wait for its result."""
        return self.start_call(function, when_idle=when_idle).result()

    def start_call(self, function: Callable[[Engine], T], *, when_idle: bool = False) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            while when_idle and self._engine.has_work:
                self._step()
            try:
                result.set_result(function(self._engine))
            except Exception as error:
                result.set_exception(error)

        self._post(run)
        return result

    def stop(self) -> None:
        """For when no caller is left. It takes no lock and does not wait, so the garbage collector may call it."""
        self._is_closed = True
        self._inbox.put(None)

    def close(self) -> None:
        if self._process != os.getpid():
            self._is_closed = True
            return
        with self._lock:
            self.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _post(self, message: Callable[[], None]) -> None:
        if self._process != os.getpid() and not self._is_closed:
            self._restart_after_fork()
        with self._lock:
            if self._is_closed:
                raise SametokenError(CLOSED)
            self._inbox.put(message)

    def _restart_after_fork(self) -> None:
        if self._engine.has_work:
            raise SametokenError("this process was forked while the model was generating. Load it anew here")
        self._start()

    def _start(self) -> None:
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.RLock()  # no message may follow the last one
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="sametoken-engine", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        engine = self._engine
        while True:
            if engine.has_work and self._inbox.empty():
                self._step()
            elif message := self._inbox.get():
                message()
                del message  # it holds its requests
            else:
                break
        engine.abort([*engine.scheduler.running, *engine.scheduler.waiting], CLOSED)
        engine.runner.backend.close()
        del self._engine  # frees the weights and the cache, even if a stream still holds this object

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:
            _log.exception("sametoken: a step failed, and the requests in it with it.")
            self._engine.abort(self._engine.scheduler.running, f"the engine failed: {error!r}")
            self._engine.clear_caches()
