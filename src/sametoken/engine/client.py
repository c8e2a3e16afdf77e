"""How every front end submits requests, aborts them and collects their outputs, blocking or async.

Callers never touch the core. They post messages, which run between its steps, and read outputs from a queue.
"""

import abc
import asyncio
import atexit
import contextlib
import logging
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Self, TypeAlias, TypeVar

from ..errors import DeviceLostError, SametokenError
from ..utils.faults import FaultLog
from .core import EngineCore
from .request import EngineRequest
from .request_output import ENGINE_FAILED, RequestOutput

T = TypeVar("T")
_Message: TypeAlias = Callable[[], None]

_GATHER_SECONDS, _POLL_SECONDS = 0.01, 0.0005
CLOSED = "the model is closed"
_log = logging.getLogger("sametoken")


class Collector:
    """One caller's requests, and the outputs that it has not read yet. The engine never waits for the reader.

    Closing it, or leaving its `with` block, aborts the requests that have not ended.
    """

    def __init__(self, client: "EngineClient", *, stream: bool = False) -> None:
        """With `stream`, a request has an output for each step that adds to it. Otherwise it has one, at its end."""
        self.is_streamed = stream
        self._client = client
        self._unfinished: set[EngineRequest] = set()
        self._outputs: SimpleQueue[list[RequestOutput]] = SimpleQueue()
        self.async_reader: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        """The event that the client sets after it has delivered outputs, and the loop that waits for it."""
        self._num_delivered = self._num_read = 0  # each is written by one thread
        self._num_ended = self._num_added = 0  # likewise
        self._is_resting = False

    @property
    def num_unfinished(self) -> int:
        """The requests whose last output has not been read."""
        return len(self._unfinished)

    @property
    def num_unread_values(self) -> int:
        return self._num_delivered - self._num_read

    @property
    def has_outputs(self) -> bool:
        """Whether `get` would return at once."""
        return not self._outputs.empty()

    @property
    def wants_waking(self) -> bool:
        """For the client. A resting reader is woken only when all its requests have ended."""
        return not self._is_resting or self._num_ended == self._num_added

    def add(self, requests: Sequence[EngineRequest]) -> None:
        self._unfinished.update(requests)
        self._num_added += len(requests)
        self._client.submit(requests, self)

    def get(self) -> list[RequestOutput]:
        """Wait for the outputs of one step. There must be an unfinished request."""
        return self._mark_read(self._client.wait_for(self._outputs))

    def __iter__(self) -> Iterator[RequestOutput]:
        while self._unfinished:
            yield from self.get()

    async def get_async(self) -> list[RequestOutput]:
        is_ready = asyncio.Event()
        self.async_reader = asyncio.get_running_loop(), is_ready
        while self._outputs.empty():
            await is_ready.wait()
            is_ready.clear()
        return self._mark_read(self._outputs.get())

    async def rest(self, until: float) -> None:
        """Let outputs gather until this time on the event loop's clock, or until all the requests have ended."""
        is_over, loop = asyncio.Event(), asyncio.get_running_loop()
        self.async_reader, self._is_resting = (loop, is_over), True
        timer = loop.call_at(until, is_over.set)
        try:
            if not self.wants_waking:
                await is_over.wait()
        finally:
            self._is_resting = False
            timer.cancel()

    def deliver(self, outputs: list[RequestOutput]) -> None:
        """For the client, on the thread that steps the core."""
        self._num_delivered += sum(output.num_values for output in outputs)
        self._outputs.put(outputs)
        self._num_ended += sum(bool(output.finish_reason) for output in outputs)

    def close(self) -> None:
        if self._unfinished:
            self._client.abort(list(self._unfinished))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mark_read(self, outputs: list[RequestOutput]) -> list[RequestOutput]:
        self._num_read += sum(output.num_values for output in outputs)
        self._unfinished.difference_update(output.request for output in outputs if output.finish_reason)
        return outputs


class EngineClient(abc.ABC):
    """Its two kinds differ only in which thread steps the core."""

    def __init__(self, core: EngineCore) -> None:
        self.on_finish: Callable[[RequestOutput], None] | None = None
        """Called with the last output of every request, aborted ones too, on the thread that steps the core."""
        self.num_expected: Callable[[], int] = lambda: 0
        """How many requests the front end has accepted, submitted or not. An idle engine waits briefly for them."""
        self._core = core
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._collectors: dict[EngineRequest, Collector] = {}
        self._pending_aborts: dict[_Message, None] = {}
        self._gather_until = 0.0
        self._fatal_error: str | None = None  # once it is set, the core is not used again
        self._observer_faults = FaultLog("recording a request's end failed. Outputs are not affected.")

    def run(
        self, requests: Sequence[EngineRequest], on_progress: Callable[[int], None] | None = None
    ) -> list[RequestOutput]:
        """The whole output of each request, in order. Leaving early, as on Ctrl-C, aborts them."""
        outputs: dict[EngineRequest, RequestOutput] = {}
        with Collector(self) as collector:
            collector.add(requests)
            for output in collector:
                outputs[output.request] = output
                if on_progress:
                    on_progress(1)
        return [outputs[request] for request in requests]

    def stream(self, requests: Sequence[EngineRequest]) -> Generator[RequestOutput, None, None]:
        """Outputs as they come. Closing or dropping the generator aborts the requests."""
        with Collector(self, stream=True) as collector:
            collector.add(requests)
            yield from collector

    def submit(self, requests: Sequence[EngineRequest], collector: Collector) -> None:
        def add() -> None:
            self._collectors |= dict.fromkeys(requests, collector)
            if self._fatal_error:
                self._fail(requests, self._fatal_error)
            else:
                self._deliver(self._core.add_requests(requests, collector, stream=collector.is_streamed))

        self._post(add)

    def abort(self, requests: Sequence[EngineRequest]) -> None:
        """It takes no lock, so the garbage collector may call it, on any thread."""

        def abort() -> None:
            self._pending_aborts.pop(abort, None)
            if not self._fatal_error:
                self._deliver(self._core.abort(requests, "the request was cancelled"))

        self._pending_aborts[abort] = None
        self._inbox.put(abort)

    @abc.abstractmethod
    def wait_for(self, queue: "SimpleQueue[T]") -> T:
        """The next item of a queue that the core's outputs fill."""

    def _post(self, message: _Message) -> None:
        self._inbox.put(message)

    def _advance(self) -> bool:
        """Run a message, or with none waiting a step. Returns False for the message that ends the client."""
        if self._core.has_work and self._inbox.empty() and not self._fatal_error:
            self._step()
        elif message := self._inbox.get():
            if not self._core.has_work:
                self._gather_until = time.monotonic() + _GATHER_SECONDS
            message()
            while self._awaits_requests():
                time.sleep(_POLL_SECONDS)
        else:
            return False
        return True

    def _awaits_requests(self) -> bool:
        """Whether the rest of a burst is on its way, which would end a pass later if its first request went ahead."""
        is_more_coming = self._inbox.empty() and self.num_expected() > len(self._collectors)
        return is_more_coming and self._core.has_work and time.monotonic() < self._gather_until

    def _step(self) -> None:
        self._deliver(self._core.step())

    def _fail(self, requests: Iterable[EngineRequest], reason: str) -> None:
        """End requests that the core cannot end."""
        self._deliver([RequestOutput.failure(request, reason) for request in requests])

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        by_collector: dict[Collector, list[RequestOutput]] = defaultdict(list)
        for output in outputs:
            by_collector[self._collectors[output.request]].append(output)
            if output.finish_reason:
                del self._collectors[output.request]
                if self.on_finish:
                    with self._observer_faults:
                        self.on_finish(output)
        for collector, each in by_collector.items():
            collector.deliver(each)
        _wake_async_readers(by_collector)


def _wake_async_readers(collectors: Iterable[Collector]) -> None:
    """Each event loop is woken once, since every wake-up is a system call that gives the interpreter's lock away."""

    def set_all(events: list[asyncio.Event]) -> None:
        for event in events:
            event.set()

    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = defaultdict(list)
    for loop, event in filter(None, (collector.async_reader for collector in collectors if collector.wants_waking)):
        by_loop[loop].append(event)
    for loop, events in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the readers' event loop has closed
            loop.call_soon_threadsafe(set_all, events)


class InlineClient(EngineClient):
    """Steps the core on the caller's thread while it waits, so that logits processors run on that thread.

    An exception in a step reaches the caller, who must then discard the core.
    """

    def wait_for(self, queue: "SimpleQueue[T]") -> T:
        while queue.empty():
            self._advance()
        return queue.get()


class ThreadedClient(EngineClient):
    """Steps the core on a thread of its own.

    So requests from many threads and tasks share batches, and Ctrl-C, which Python delivers to the main thread, can
    never interrupt a step halfway.
    """

    def __init__(self, core: EngineCore) -> None:
        super().__init__(core)
        self._is_closed = False
        self._lock = threading.RLock()  # no message may follow the last one
        self._thread: threading.Thread | None = None
        self._start()
        _started.add(self)

    @property
    def is_alive(self) -> bool:
        return not self._fatal_error and (self._thread.is_alive() if self._thread else not self._is_closed)

    async def run_async(self, requests: Sequence[EngineRequest]) -> list[RequestOutput]:
        """As `run`. Cancelling the task aborts the requests."""
        outputs: dict[EngineRequest, RequestOutput] = {}
        with Collector(self) as collector:
            collector.add(requests)
            while collector.num_unfinished:
                for output in await collector.get_async():
                    outputs[output.request] = output
        return [outputs[request] for request in requests]

    async def stream_async(self, requests: Sequence[EngineRequest]) -> AsyncGenerator[RequestOutput, None]:
        with Collector(self, stream=True) as collector:
            collector.add(requests)
            while collector.num_unfinished:
                for output in await collector.get_async():
                    yield output

    def wait_for(self, queue: "SimpleQueue[T]") -> T:
        return queue.get()

    def call(self, function: Callable[[EngineCore], T], *, when_idle: bool = False) -> T:
        """Run a function between two steps, or once all earlier requests have ended, and wait for its result."""
        return self._start_call(function, when_idle).result()

    async def call_async(self, function: Callable[[EngineCore], T]) -> T:
        return await asyncio.wrap_future(self._start_call(function, when_idle=False))

    def stop(self) -> None:
        """For when no caller is left. It takes no lock and does not wait, so the garbage collector may call it."""
        self._is_closed = True
        self._inbox.put(None)

    def close(self) -> None:
        with self._lock:
            self.stop()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def after_fork(self) -> None:
        """In a child, while it has a single thread. The parent's others may have held the lock and the queue."""
        self._lock, self._inbox, self._thread = threading.RLock(), SimpleQueue(), None

    def _start_call(self, function: Callable[[EngineCore], T], when_idle: bool) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            while when_idle and self._core.has_work and not self._fatal_error:
                with self._stopping_on_fault():
                    self._step()
                    for abort in list(self._pending_aborts):  # abort now; repeating it later is harmless
                        abort()
            try:
                if self._fatal_error:
                    raise SametokenError(self._fatal_error)
                result.set_result(function(self._core))
            except BaseException as error:
                result.set_exception(error)

        self._post(run)
        return result

    def _post(self, message: _Message) -> None:
        with self._lock:
            if self._is_closed:
                raise SametokenError(CLOSED)
            if not self._thread:
                self._start()
            self._inbox.put(message)

    def _start(self) -> None:
        if self._core.has_work:
            raise SametokenError("this process was forked while the model was generating. Load it anew here")
        self._thread = threading.Thread(target=self._serve, name="sametoken-engine", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        is_open = True
        while is_open:
            with self._stopping_on_fault():
                is_open = self._advance()
        if not self._fatal_error:
            with self._stopping_on_fault():
                self._deliver(self._core.abort(list(self._collectors), CLOSED))
        self._core.close()
        del self._core  # frees the weights and the cache, even if a stream still holds this client

    @contextlib.contextmanager
    def _stopping_on_fault(self) -> Iterator[None]:
        """A fault outside a step leaves the core in an unknown state. The thread stays, to give callers the error."""
        try:
            yield
        except BaseException as error:
            _log.exception("sametoken: the engine cannot recover, and has stopped. Load the model again.")
            self._fatal_error = f"{ENGINE_FAILED} and has stopped: {error!r}"
            self._fail(self._collectors, self._fatal_error)

    def _step(self) -> None:
        try:
            outputs = self._core.step()
        except DeviceLostError:
            raise  # no later step could succeed, so the engine stops
        except BaseException as error:  # a panic in a library written in Rust is no Exception
            _log.exception("sametoken: a step failed, and the requests in it with it.")
            reason = f"{ENGINE_FAILED}: {error!r}"
            self._fail(self._collectors.keys() - self._core.requests(), reason)  # the step lost their last outputs
            outputs = self._core.recover(reason)
        self._deliver(outputs)


_started: "weakref.WeakSet[ThreadedClient]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No thread may be running a kernel while the interpreter frees its code."""
    for client in list(_started):
        client.close()


def _after_fork() -> None:
    for client in _started:
        client.after_fork()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
