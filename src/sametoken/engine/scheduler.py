"""Decides which tokens a step computes.

There are no phases. Oldest first, each request computes the tokens that it has not computed yet, under one budget.
"""

from collections import deque
from collections.abc import Callable, Collection

from ..backends.interface import Capacity
from .kv_cache import KVCacheManager
from .request_state import RequestState
from .sequence import TokenSequence


class Scheduler:
    def __init__(self, cache: KVCacheManager, capacity: Capacity, on_release: Callable[[TokenSequence], None]) -> None:
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # oldest first; only these hold pages
        self._cache, self._capacity, self._on_release = cache, capacity, on_release

    def schedule(self) -> dict[RequestState, int]:
        """How many tokens each request computes in this step. Their pages are reserved."""
        counts: dict[RequestState, int] = {}
        budget, may_admit = self._capacity.num_rows, True
        while budget and (len(counts) < len(self.running) or (may_admit and self._admit())):
            state = self.running[len(counts)]
            table = state.table
            if not self._cache.reserve(table, state.num_to_compute):
                self._preempt_newest()  # perhaps this very request; the oldest always fits alone
                may_admit = False
                continue
            stop = self._cache.extend(table, min(state.num_to_compute, table.num_computed + budget))
            counts[state] = stop - table.num_computed
            budget -= counts[state]
            self._cache.publish(table, stop)
            if table.encoder and not table.encoder.is_written:
                may_admit = False  # an encoder takes long, and a step cannot be cancelled
        return counts

    def remove(self, states: Collection[RequestState]) -> None:
        for state in self.running:
            if state in states:
                self._release(state)
        remaining = [state for state in self.running if state not in states]
        if len(self.running) - len(remaining) < len(states):
            self.waiting = deque(state for state in self.waiting if state not in states)
        self.running = remaining

    def _admit(self) -> bool:
        """Start the next request if all that it has so far fits, so that a prompt never displaces anyone."""
        if not self.waiting or len(self.running) == self._capacity.num_sequences:
            return False
        state = self.waiting[0]
        self._cache.reuse_prefix(state.table, state.first_logit_index)
        if not self._cache.reserve(state.table, state.num_to_compute):
            self._cache.release(state.table)
            return False
        if not state.preemptions:
            state.cached_tokens = state.table.num_computed
        self.running.append(self.waiting.popleft())
        return True

    def _preempt_newest(self) -> None:
        state = self.running.pop()
        self._release(state)
        state.preemptions += 1
        self.waiting.appendleft(state)

    def _release(self, state: RequestState) -> None:
        self._cache.release(state.table)
        self._on_release(state.sequence)
