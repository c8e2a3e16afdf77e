"""Drafts with a smaller model, batched over all sequences and with a cache of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..backends.interface import Span
from ..runtime.costs import Load
from ..runtime.pages import PageTable
from ..runtime.runner import Runner, span_of
from ..runtime.sequence import TokenSequence
from .drafter import Draft

# The first passes fault in memory. Believing them would end the drafting that could correct them.
_COLD_PASSES = 8


@dataclass(eq=False)
class _State:
    table: PageTable
    guesses: list[int] = field(default_factory=list)  # those that lie in the cache after `table.num_computed`

    def keep_right_guesses(self) -> None:
        """The last committed token always stays to be computed, since its logits are needed."""
        committed = self.table.sequence.token_ids[self.table.num_computed : -1]
        for guess, token in zip(self.guesses, committed, strict=False):
            if guess != token:
                break
            self.table.num_computed += 1
        self.guesses = []


class ModelDrafter:
    is_free = False

    def __init__(self, runner: Runner, target: Runner) -> None:
        self.runner = runner
        self._target = target
        self._vocab_size = min(runner.architecture.vocab_size, target.architecture.vocab_size)
        self._states: dict[TokenSequence, _State] = {}
        self._num_passes = 0
        self._mean_length = 0.0  # of the sequences in the last pass
        self._choice_seconds = 0.0  # lately, for one token

    def extend(self, drafts: Sequence[Draft]) -> None:
        waiting = [draft for draft in drafts if draft.tokens or self._start(draft)]
        while waiting:
            waiting = self._advance(waiting)

    def extend_seconds(self, num_drafts: int) -> float:
        context = num_drafts * self._mean_length
        load = Load(num_drafts, num_drafts, context, context)
        seconds = self._seconds(load) + num_drafts * self._choice_seconds
        return min(seconds, self._guessed_seconds(load)) if self._num_passes < _COLD_PASSES else seconds

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        state = self._states.get(sequence)
        num_seen = state.table.num_computed + len(state.guesses) if state else self.runner.pool.num_cached(sequence)
        num_rows = len(sequence) - 1 - num_seen
        reader, source = self.runner.reader, sequence.source
        reading = reader.seconds if reader and source and not self.runner.pool.has_read(source) else 0.0
        if num_rows < 2:
            return reading
        load = Load(1 + num_rows, 1, 0, num_rows * (sequence.context - len(sequence) / 2))
        return reading + self._seconds(load) - self._seconds(Load(1, 1, 0, 0))

    def release(self, sequence: TokenSequence) -> None:
        if state := self._states.pop(sequence, None):
            state.keep_right_guesses()
            self.runner.pool.release(state.table)

    def clear(self) -> None:
        self.runner.pool.forget_prefixes()

    def _seconds(self, load: Load) -> float:
        return self.runner.costs.seconds(load) or self._guessed_seconds(load)

    def _guessed_seconds(self, load: Load) -> float:
        """The target's time, in proportion to the weights' bytes."""
        return self.runner.network.num_bytes / self._target.network.num_bytes * self._target.costs.seconds(load)

    def _start(self, draft: Draft) -> bool:
        """False if the draft model has no room for the sequence."""
        sequence, pool, num_positions = draft.sequence, self.runner.pool, self.runner.architecture.num_positions
        state = self._states.get(sequence) or self._states.setdefault(sequence, _State(PageTable(sequence)))
        state.keep_right_guesses()
        positions = sequence.positions(state.table.num_computed, len(sequence))
        room = min(self.runner.capacity.sequence_length + 1 - len(sequence), num_positions - positions[-1])
        draft.limit = min(draft.limit, room) if room > 0 and max(positions) < num_positions else 0
        if draft.limit and not state.table.pages:
            pool.reuse(state.table, len(sequence) - 1)
        if draft.limit and not pool.reserve(state.table, len(sequence) + draft.limit - 1):
            draft.limit = 0
        self.runner.read_source(state.table)
        return draft.is_open

    def _advance(self, drafts: list[Draft]) -> list[Draft]:
        """One pass, as far as the rows allow. Returns the drafts that are still catching up or found no row."""
        spans: list[Span] = []
        guessing: list[Draft] = []
        num_rows = self.runner.capacity.num_rows
        for draft in drafts:
            if not num_rows:
                break
            spans.append(self._next_span(draft, num_rows))
            num_rows -= len(spans[-1].token_ids)
            guessing += [draft] * spans[-1].num_logits
        self._mean_length = Load.of(spans).context / len(spans)
        start = time.perf_counter()
        logits = self.runner.run(spans)
        self._num_passes += 1
        choices = [
            draft.sequence.sampler.choice(row, draft.sequence.token_ids + draft.tokens, for_draft=True)
            for row, draft in enumerate(guessing)
        ]
        picks = self.runner.choose(logits, choices)
        if picks:
            seconds = max(0.0, time.perf_counter() - start - self.runner.pass_seconds)
            self._choice_seconds += 0.1 * (seconds / len(picks) - self._choice_seconds)
        for draft, pick in zip(guessing, picks, strict=True):
            if pick.error or pick.token_id >= self._vocab_size:
                draft.limit = len(draft.tokens)
            else:
                draft.tokens.append(pick.token_id)
                draft.confidences.append(math.exp(pick.logprob))
        return drafts[len(guessing) :]

    def _next_span(self, draft: Draft, max_rows: int) -> Span:
        sequence, state = draft.sequence, self._states[draft.sequence]
        table = state.table
        if draft.tokens:
            state.guesses.append(draft.tokens[-1])
            return span_of(table, len(sequence) + len(draft.tokens) - 1, draft.tokens[-1:], 1)
        start, table.num_computed = table.num_computed, min(len(sequence), table.num_computed + max_rows)
        self.runner.pool.publish(table, table.num_computed)
        # A token that only the target has is read as token 0. That can spoil a guess, and nothing else.
        known = [token if token < self._vocab_size else 0 for token in sequence.token_ids[start : table.num_computed]]
        return span_of(table, start, known, int(table.num_computed == len(sequence)))
