"""What all routes share: the model's name, the bound on the queue, and the metrics."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import fastapi

from ...utils.checks import describe
from ..engines.base import Engine
from ..openai.errors import ApiError
from .metrics import Metrics


def json_response(body: Any, status: int = 200, headers: Any = None) -> fastapi.Response:
    """In ASCII, because a message may quote a lone surrogate."""
    return fastapi.Response(json.dumps(body), status, headers, "application/json")


class Service:
    """Its methods run on the event loop."""

    def __init__(self, engine: Engine, name: str, max_queue: int) -> None:
        self.name, self.fingerprint, self.metrics = name, engine.fingerprint, Metrics()
        self.start_time = int(time.time())
        self.client, self._max_queue, self._num_admitted = engine.client, max_queue, 0
        self.client.on_finish = self.metrics.record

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
