"""What `/health` reports. It needs no key, so it says only whether the engine works."""

import time

from ...engine.client import ThreadedClient
from ...engine.request_output import RequestOutput

# A load balancer sends nothing to a server that is unhealthy, so recovery cannot wait for a request to succeed.
FAULT_MEMORY_SECONDS = 30


class Health:
    def __init__(self, client: ThreadedClient) -> None:
        self._client = client
        self._failing_until = 0.0

    def record(self, output: RequestOutput) -> None:
        """Takes a request's last output. One that its client cancelled or got wrong says nothing of the engine."""
        if output.is_engine_fault:
            self._failing_until = time.monotonic() + FAULT_MEMORY_SECONDS
        elif not output.error and (output.num_generated or output.prompt_scores):
            self._failing_until = 0.0

    def problem(self) -> str | None:
        if not self._client.is_alive:
            return "the engine has stopped"
        return "requests are failing in the engine" if time.monotonic() < self._failing_until else None
