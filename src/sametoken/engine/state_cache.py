"""Gives sequences the slots for their recurrent states, and keeps snapshots of those for the prefix cache.

A state cannot be cut back, so a later request can resume only where a snapshot was taken. Those places are:

- shortly before the end of a prompt, since a chat template may end the same turn differently the next time;
- the two latest of every 32nd token after that, so that one lies near the end of the output, wherever that comes;
- where a prompt leaves cached pages that had no snapshot, such as the end of a system prompt.
"""

import sys
from collections import deque
from dataclasses import dataclass, field

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import NO_SLOT, StateSpan
from .page_pool import PagePool
from .sequence import TokenSequence

MIN_SLOTS = 2  # a sequence's own, and the snapshot that it resumes
_PERIOD, _NUM_ROLLING = 2 * PAGE_SIZE, 2


@dataclass(eq=False)
class RecurrentState:
    """One sequence's. It lies in the sequence's own slot, or in a snapshot that has just been taken or resumed."""

    sequence: TokenSequence
    own: int = NO_SLOT
    source: int = NO_SLOT  # where it lies
    num_tokens: int = 0  # that it has taken in. Any later ones that were computed are in the log
    prompt_end: int = 0
    junction: int = 0
    rolling: deque[bytes] = field(default_factory=deque)

    def wants_snapshot(self, num_tokens: int) -> bool:
        return num_tokens in (self.prompt_end, self.junction) or self.is_rolling(num_tokens)

    def is_rolling(self, num_tokens: int) -> bool:
        is_late = num_tokens > max(self.prompt_end, len(self.sequence) - _NUM_ROLLING * _PERIOD)
        return is_late and (num_tokens - self.prompt_end) % _PERIOD == 0 and num_tokens != self.junction


class StateCache:
    def __init__(self, pool: PagePool, *, takes_snapshots: bool) -> None:
        self.pool, self._takes_snapshots = pool, takes_snapshots
        # Until the coming pass has ended, these are not written, and others may not be overwritten.
        self._taken: list[tuple[bytes, int]] = []
        self._left: list[int] = []
        self._outdated: list[bytes] = []

    def resume(self, state: RecurrentState, num_tokens: int, num_paged: int, max_tokens: int) -> None:
        """From a snapshot, or from nothing. `num_paged` tokens had cached pages, and `max_tokens` could have."""
        if num_tokens:
            state.source, state.num_tokens = self.pool.acquire(state.sequence.key(num_tokens)), num_tokens
        end = min(max_tokens + 1, state.sequence.num_prompt_tokens)
        state.prompt_end = max(0, end - PAGE_SIZE) // PAGE_SIZE * PAGE_SIZE
        state.junction = num_paged if num_paged >= num_tokens + _PERIOD else 0

    def fork(self, state: RecurrentState, sequence: TokenSequence) -> RecurrentState:
        """It reads the other's slot and writes one of its own, so the other must not go on. It takes no snapshots."""
        self.pool.share(state.source)
        return RecurrentState(sequence, source=state.source, num_tokens=state.num_tokens, prompt_end=sys.maxsize)

    def can_reserve(self, state: RecurrentState) -> bool:
        return state.own != NO_SLOT or self.pool.num_available > 0

    def reserve(self, state: RecurrentState) -> None:
        if state.own == NO_SLOT:
            state.own = self.pool.allocate()

    def advance(self, state: RecurrentState, start: int, num_committed: int) -> StateSpan:
        """For a span of the coming pass, of which `num_committed` tokens are no drafts. Call `end_pass` after that."""
        stop = start + num_committed if num_committed else state.num_tokens
        targets = [self._target(state, num_tokens) for num_tokens in range(state.num_tokens + 1, stop + 1)]
        span = StateSpan(state.source, state.own, start - state.num_tokens, targets)
        if targets:
            self._left += (slot for slot in (state.source, *targets[:-1]) if slot not in (NO_SLOT, state.own))
            state.source, state.num_tokens = targets[-1], stop
        return span

    def end_pass(self) -> None:
        for key, slot in self._taken:
            self.pool.publish(key, slot)
        for slot in self._left:
            self.pool.release(slot)
        for key in self._outdated:
            self.pool.discard(key)
        self._taken, self._left, self._outdated = [], [], []

    def release(self, state: RecurrentState) -> None:
        for slot in {state.own, state.source} - {NO_SLOT}:
            self.pool.release(slot)
        state.own, state.source, state.num_tokens = NO_SLOT, NO_SLOT, 0

    def forget_prefixes(self) -> None:
        self.end_pass()
        self.pool.forget_prefixes()

    def _target(self, state: RecurrentState, num_tokens: int) -> int:
        """The slot for the state after so many tokens. A snapshot takes only a slot that no sequence has asked for."""
        if num_tokens % PAGE_SIZE or not self._takes_snapshots or not state.wants_snapshot(num_tokens):
            return state.own
        key = state.sequence.key(num_tokens)
        if key in self.pool or any(key == taken for taken, _ in self._taken) or not self.pool.num_available:
            return state.own
        self._taken.append((key, slot := self.pool.allocate()))
        if state.is_rolling(num_tokens):
            state.rolling.append(key)
            if len(state.rolling) > _NUM_ROLLING:
                self._outdated.append(state.rolling.popleft())
        return slot
