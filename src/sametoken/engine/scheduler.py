"""Decides which tokens a step computes, under one budget of rows. Order cannot change a result, so it serves fairness.

Every sequence that is decoding gets its row. Callers then take turns at the rest, for their prompts, oldest first.
A beam search counts as one sequence for each beam. One with more beams than a batch has room for runs alone.
A request with nothing pending is paused by the caller who steers it, and gives up its pages when nothing else can run.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

from ..backends.interface import Capacity
from .disk_prefixes import DiskPrefixes
from .kv_cache import KVCacheManager
from .request_state import RequestState, Schedulable
from .sequence import TokenSequence

_SHARES = 4  # beside others, a caller's prompts get this part of a step's rows, so that steps stay short
_MAX_BLOCKED, _MAX_OVERTAKES = 8, 64  # requests that lack pages in one step; how often others may pass one


@dataclass(eq=False)
class _Caller:
    waiting: deque[RequestState] = field(default_factory=deque)
    running: list[RequestState] = field(default_factory=list)  # oldest first
    held: int = 0  # how many sequences those count as


class Scheduler:
    def __init__(
        self,
        cache: KVCacheManager,
        capacity: Capacity,
        on_release: Callable[[TokenSequence], None],
        disk: DiskPrefixes | None = None,
    ) -> None:
        self.running: list[RequestState] = []  # oldest first; only these hold pages
        self.starting: RequestState | None = None  # between steps, it is set only if admitting it has raised
        self._callers: dict[Hashable, _Caller] = {}  # in the order of their turns
        self._cache, self._capacity, self._on_release, self._disk = cache, capacity, on_release, disk
        self._may_admit, self._read_deadline = True, 0.0
        self._held = self._num_encoded = 0  # sequences that run, and rows for the encoder in this step
        self._blocked: list[RequestState] = []  # in this step, for lack of pages

    def add(self, state: RequestState) -> None:
        self._callers.setdefault(state.caller, _Caller()).waiting.append(state)

    def schedule(self) -> dict[Schedulable, int]:
        """How many tokens each sequence computes in this step. Their pages are reserved.

        There are none if all that wait are still being read from the disk cache.
        """
        self._make_room()
        if self._disk:
            self._read_deadline = self._disk.deadline(is_idle=not self.running)
        counts = {
            item: self._take(item, 1)
            for item in self._pending(self.running)
            if item.num_to_compute - item.table.num_computed == 1
        }
        budget, is_shared = self._capacity.num_rows - len(counts), len(self._callers) > 1
        for key, caller in list(self._callers.items()):
            share = left = min(budget, max(self._capacity.num_rows // _SHARES, 1)) if is_shared else budget
            reading = [item for item in reversed(self._pending(caller.running)) if item not in counts]
            while left and (item := reading.pop() if reading else self._admit(caller)):
                if item is not item.owner or not (is_shared or self._cache.states) or self._skip_cached(item.owner):
                    counts[item] = self._take(item, left)
                    left -= counts[item]
            if left < share:
                budget -= share - left
                self._callers[key] = self._callers.pop(key)
        if not counts and (paused := [state for state in self.running if not state.pending]):
            for state in paused:
                self._preempt(state)
            return self.schedule()
        return counts

    def remove(self, states: Collection[RequestState]) -> None:
        running = [state for state in self.running if state in states]
        for state in running:
            self._release(state)
        for key in {state.caller for state in states}:
            caller = self._callers[key]
            if len(running) < len(states):
                caller.waiting = deque(state for state in caller.waiting if state not in states)
            if not caller.waiting and not caller.running:
                del self._callers[key]

    def _pending(self, states: list[RequestState]) -> list[Schedulable]:
        return [item for state in states for item in state.pending][: self._capacity.num_sequences]

    def _make_room(self) -> None:
        """All preemption comes first, because a sequence that has been scheduled has offered its pages to others."""
        is_full = self._blocked or self._held >= self._capacity.num_sequences
        self._may_admit, self._blocked, self._num_encoded = True, [], 0
        if (
            is_full
            and len(self._callers) > 1
            and self.running
            and self._held_by(victim := self._victim()) > self._least_held() + victim.width
        ):
            self._preempt(victim)
        for state in list(self.running):
            while state.is_running and not all(self._cache.reserve(p.table, p.num_to_compute) for p in state.pending):
                self._preempt(self._victim())  # perhaps this very request; the oldest always fits alone
                self._may_admit = False

    def _admit(self, caller: _Caller) -> RequestState | None:
        """Start the caller's next request if all that it has so far fits, and no other caller has a better claim."""
        if not caller.waiting or not self._may_admit or self._held >= self._capacity.num_sequences:
            return None
        num_paused = next((index for index, each in enumerate(caller.waiting) if each.pending), None)
        if num_paused is None:
            return None
        caller.waiting.rotate(-num_paused)
        held, state = caller.held, caller.waiting[0]
        if held >= self._capacity.num_sequences // len(self._callers) and held > self._least_held():
            return None
        if any(held > self._held_by(each) or each.num_overtakes >= _MAX_OVERTAKES for each in self._blocked):
            return None
        self.starting = state
        if self._disk and not self._disk.restore(state.table, state.first_logit_index, self._read_deadline):
            self.starting = None
            return None
        is_blocked = 0 < self._held > self._capacity.num_sequences - state.width or not self._start(state)
        self.starting = None
        if is_blocked:
            self._blocked.append(state)
            self._may_admit = len(self._blocked) < _MAX_BLOCKED
            return None
        for each in self._blocked:
            each.num_overtakes += 1
        self.running.append(state)
        caller.running.append(caller.waiting.popleft())
        state.is_running, caller.held, self._held = True, held + state.width, self._held + state.width
        return state

    def _start(self, state: RequestState, num_computed: int = 0) -> bool:
        self._cache.reuse_prefix(state.table, state.first_logit_index)
        if not self._cache.reserve(state.table, state.num_to_compute):
            self._cache.release(state.table)
            return False
        if not state.preemptions:
            state.cached_tokens += state.table.num_computed - num_computed
        return True

    def _skip_cached(self, state: RequestState) -> bool:
        """Callers that read the same prompt side by side each compute a part of it. Returns whether it still runs.

        With recurrent layers this serves a lone caller too, since a snapshot is offered only after its pass.
        """
        num_computed = state.table.num_computed
        if self._cache.num_cached(state.sequence, state.first_logit_index) <= num_computed:
            return True
        self._cache.release(state.table)
        if not (is_running := self._start(state, num_computed)):
            self._preempt(state)
        return is_running

    def _take(self, item: Schedulable, max_rows: int) -> int:
        table = item.table
        stop = self._cache.extend(table, min(item.num_to_compute, table.num_computed + max_rows))
        self._cache.publish(table, stop)
        if table.encoder and not table.encoder.is_written:  # an encoder takes long, and a step cannot be cancelled
            self._num_encoded += table.sequence.encoder_length
            self._may_admit &= self._cache.layout.has_ragged_encoder and self._num_encoded < self._capacity.num_rows
        return stop - table.num_computed

    def _held_by(self, state: RequestState) -> int:
        return self._callers[state.caller].held

    def _least_held(self) -> int:
        """The fewest sequences that a caller with waiting requests holds."""
        return min((each.held for each in self._callers.values() if each.waiting), default=self._held)

    def _victim(self) -> RequestState:
        """The newest sequence of the caller that has the most."""
        return max(reversed(self.running), key=self._held_by)

    def _preempt(self, state: RequestState) -> None:
        self._release(state)
        state.preemptions += 1
        self._callers[state.caller] = caller = self._callers.pop(state.caller)
        caller.waiting.appendleft(state)

    def _release(self, state: RequestState) -> None:
        self.running.remove(state)
        (caller := self._callers[state.caller]).running.remove(state)
        state.is_running, caller.held, self._held = False, caller.held - state.width, self._held - state.width
        state.release(self._cache)
        self._on_release(state.sequence)
