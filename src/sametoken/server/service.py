"""The bridge between the event loop and the engine's thread."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, TypeVar

import fastapi

from ..assembly.host import Host
from ..checks import describe
from ..engine.request import Request
from ..protocol.errors import ApiError
from .metrics import Metrics

T = TypeVar("T")


def json_response(body: Any, status: int = 200, headers: Any = None) -> fastapi.Response:
    """In ASCII, because a message may quote a lone surrogate."""
    return fastapi.Response(json.dumps(body), status, headers, "application/json")


class Service:
    """Its methods run on the event loop."""

    def __init__(self, host: Host, name: str, max_queue: int) -> None:
        self.name, self.fingerprint, self.metrics = name, host.fingerprint, Metrics()
        self.start_time = int(time.time())
        self.engine, self._max_queue, self._num_admitted = host._engine, max_queue, 0

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", self.name):
            message = f"the model {describe(name)} is not served here. This one is: {self.name}"
            raise ApiError(message, status=404, param="model", code="model_not_found")

    def check_room(self, count: int) -> None:
        if count > self._max_queue:
            raise ApiError(f"the request has {count} sequences, and the queue holds {self._max_queue}")
        if self._num_admitted + count > self._max_queue:
            raise ApiError(f"the queue of {self._max_queue} is full. Try again soon", status=429, code="queue_full")

    @contextlib.contextmanager
    def admit(self, count: int) -> Iterator[None]:
        self.check_room(count)
        self._num_admitted += count
        try:
            yield
        finally:
            self._num_admitted -= count

    async def follow(
        self, requests: Sequence[Request], snapshot: Callable[[int], T], *, is_live: bool
    ) -> AsyncGenerator[T, None]:
        """Run requests, with a snapshot after each step or only at their ends. Leaving early cancels them.

        The engine never waits for the reader.
        """
        loop, updates = asyncio.get_running_loop(), asyncio.Queue[tuple[T, bool]]()

        def listen(number: int, request: Request) -> None:
            if request.finish_reason:
                self.metrics.record(request)
            if request.finish_reason or is_live:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(updates.put_nowait, (snapshot(number), bool(request.finish_reason)))
            if request.finish_reason:
                request.listener = lambda request: None  # or only the cycle collector could free them

        for number, request in enumerate(requests):
            request.listener = functools.partial(listen, number)
        num_open = len(requests)
        self.engine.submit(requests)
        try:
            while num_open:
                update, has_ended = await updates.get()
                num_open -= has_ended
                yield update
        finally:
            if num_open:
                self.engine.cancel(requests)

    async def finish(self, requests: Sequence[Request]) -> None:
        async for _ in self.follow(requests, int, is_live=False):
            pass
