"""What all routes share: the model's name, the bound on the queue, the threads, and the metrics."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

import fastapi

from ...engine.request import EngineRequest, RequestOutput
from ...runtime.base import Engine
from ...utils.checks import describe
from ..openai.errors import ApiError
from .health import Health
from .metrics import Metrics
from .readers import Readers
from .workers import Workers

# This part of the queue is added for requests of one sequence, so that large ones cannot shut them out.
_SPARE_SHARE = 16
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Any, status: int = 200, headers: Any = None) -> fastapi.Response:
    """In ASCII, because a message may quote a lone surrogate."""
    return fastapi.Response(json.dumps(body), status, headers, "application/json")


class Service:
    """Its methods run on the event loop."""

    def __init__(self, engine: Engine, name: str, max_queue: int, max_reply_values: int) -> None:
        self.name, self.fingerprint, self.metrics = name, engine.fingerprint, Metrics()
        self.start_time = int(time.time())
        self.client, self.max_reply_values = engine.client, max_reply_values
        self.health = Health(engine.client)
        self.workers, self.readers = Workers(), Readers(max_reply_values)
        self._max_queue, self._num_unstarted, self._unfinished = max_queue, 0, set[EngineRequest]()
        self._num_single = 0
        self.client.on_finish = self._on_finish

    def check_model(self, name: str | None) -> None:
        if name not in (None, "", self.name):
            message = f"the model {describe(name)} is not served here. This one is: {self.name}"
            raise ApiError(message, status=404, param="model", code="model_not_found")

    @contextlib.contextmanager
    def admit(self, requests: Sequence[EngineRequest] = ()) -> Iterator[None]:
        """Each has a place in the queue until it ends, read or not. With none, one place is held throughout."""
        count, limit = len(requests) or 1, self._max_queue
        if count > limit:
            raise ApiError(f"the request has {count} sequences, and the queue holds {limit}")
        num_in_spare = min(self._num_single + (count == 1), limit // _SPARE_SHARE)
        if self._num_unstarted + len(self._unfinished) + count - num_in_spare > limit:
            raise ApiError(f"the queue of {limit} is full. Try again soon", status=429, code="queue_full")
        self._unfinished.update(requests)
        self._num_unstarted += not requests
        self._num_single += count == 1
        try:
            yield
        finally:
            self._unfinished.difference_update(requests)
            self._num_unstarted -= not requests
            self._num_single -= count == 1

    def _on_finish(self, output: RequestOutput) -> None:
        """On the engine's thread."""
        self._unfinished.discard(output.request)
        self.health.record(output)
        self.metrics.record(output)
