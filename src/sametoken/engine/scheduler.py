"""Decides which tokens a step computes.

There are no phases. Each request's computed count chases its token count, oldest request first, under one budget.
"""

from collections import deque
from collections.abc import Callable, Collection

from ..runtime.pages import PagePool
from ..runtime.sequence import TokenSequence
from .request import Request


class Scheduler:
    def __init__(
        self, pool: PagePool, max_requests: int, max_tokens: int, on_release: Callable[[TokenSequence], None]
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; only these hold pages
        self._pool = pool
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._on_release = on_release

    def schedule(self) -> dict[Request, int]:
        """How many tokens each request computes in this step. Their pages are reserved."""
        counts: dict[Request, int] = {}
        budget, may_admit = self._max_tokens, True
        while budget and (len(counts) < len(self.running) or (may_admit and self._admit())):
            request = self.running[len(counts)]
            if not self._pool.reserve(request.table, request.num_to_compute):
                self._preempt_newest()  # perhaps this very request; the oldest always fits alone
                may_admit = False
                continue
            counts[request] = min(budget, request.num_to_compute - request.table.num_computed)
            budget -= counts[request]
            self._pool.publish(request.table, request.table.num_computed + counts[request])
            if request.table.source and not request.table.source.is_written:
                may_admit = False  # an encoder takes long, and a step cannot be cancelled
        return counts

    def remove(self, requests: Collection[Request]) -> None:
        for request in self.running:
            if request in requests:
                self._release(request)
        remaining = [request for request in self.running if request not in requests]
        if len(self.running) - len(remaining) < len(requests):
            self.waiting = deque(request for request in self.waiting if request not in requests)
        self.running = remaining

    def _admit(self) -> bool:
        """Start the next request if all that it has so far fits, so that a prompt never displaces anyone."""
        if not self.waiting or len(self.running) == self._max_requests:
            return False
        request = self.waiting[0]
        self._pool.reuse(request.table, request.first_logit_index)
        if not self._pool.reserve(request.table, request.num_to_compute):
            self._pool.release(request.table)
            return False
        if not request.preemptions:
            request.cached_tokens = request.table.num_computed
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_newest(self) -> None:
        request = self.running.pop()
        self._release(request)
        request.preemptions += 1
        self.waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        self._pool.release(request.table)
        self._on_release(request.sequence)
