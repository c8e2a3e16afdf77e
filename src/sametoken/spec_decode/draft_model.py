"""Drafts with a smaller model, batched over all sequences and with a cache of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ..backends.interface import PassResult, Span
from ..backends.sampling import PendingToken, SampledToken, known
from ..engine.cost_model import Workload
from ..engine.kv_cache import PageTable
from ..engine.model_runner import ModelRunner, span_of
from ..engine.sequence import TokenSequence
from .drafter import Draft

# The first passes fault in memory. Believing them would end the drafting that could correct them.
_COLD_PASSES = 8


@dataclass(eq=False)
class _State:
    table: PageTable
    draft_tokens: list[int] = field(default_factory=list)  # those that lie in the cache after `table.num_computed`

    def keep_accepted(self) -> None:
        """The last committed token always stays to be computed, since its logits are needed."""
        committed = self.table.sequence.token_ids[self.table.num_computed : -1]
        for draft_token, token in zip(self.draft_tokens, committed, strict=False):
            if known(draft_token) != token:
                break
            self.table.num_computed += 1
        self.draft_tokens = []


class ModelDrafter:
    is_free = False
    _reuses_draft_rows = True  # once their tokens are accepted

    def __init__(self, runner: ModelRunner, target: ModelRunner) -> None:
        self.runner = runner
        self._target = target
        self._vocab_size = min(runner.model.vocab_size, target.model.vocab_size)
        self._states: dict[TokenSequence, _State] = {}
        self._stored: WeakKeyDictionary[TokenSequence, int] = WeakKeyDictionary()
        self._num_passes = 0
        self._sampling_seconds = 0.0  # lately, for one token

    def extend(self, drafts: Sequence[Draft]) -> None:
        waiting = [draft for draft in drafts if draft.tokens or self._start(draft)]
        while waiting:
            waiting = self._advance(waiting)

    def extend_seconds(self, num_drafts: int, context: float) -> float:
        workload = Workload(num_drafts, num_drafts, context, context)
        seconds = self._seconds(workload) + num_drafts * self._sampling_seconds
        return min(seconds, self._estimated_seconds(workload)) if self._num_passes < _COLD_PASSES else seconds

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        state, sequence = self._states.get(sequence), self._as_read(sequence)
        num_seen = state.table.num_computed + len(state.draft_tokens) if state else 0
        if not state or (self.runner.disk and state.table.is_empty):
            num_seen = max(self.runner.cache.num_cached(sequence), self._num_stored(sequence))
        num_rows = len(sequence) - 1 - num_seen
        encoder, encoder_input = self.runner.encoder, sequence.encoder_input
        encoding = (
            encoder.seconds_per_row * sequence.encoder_length
            if encoder and encoder_input and not self.runner.cache.has_encoded(sequence)
            else 0.0
        )
        if num_rows < 2:
            return encoding
        workload = Workload(1 + num_rows, 1, 0, num_rows * (sequence.context - num_rows / 2))
        return encoding + self._seconds(workload) - self._seconds(Workload(1, 1, 0, 0))

    def release(self, sequence: TokenSequence) -> None:
        if state := self._states.pop(sequence, None):
            state.keep_accepted()
            self.runner.cache.release(state.table)

    def clear(self) -> None:
        self.runner.cache.forget_prefixes()

    def _as_read(self, sequence: TokenSequence) -> TokenSequence:
        """The tokens that the model reads for a sequence."""
        return sequence

    def _num_stored(self, sequence: TokenSequence) -> int:
        """Its tokens that have their pages in the disk cache, which is asked once."""
        if self.runner.disk and sequence not in self._stored:
            self._stored[sequence] = self.runner.disk.num_stored(sequence, len(sequence))
        return self._stored.get(sequence, 0)

    def _forward(self, spans: dict[Draft, Span]) -> PassResult:
        return self.runner.run(list(spans.values()))

    def _seconds(self, workload: Workload) -> float:
        return self.runner.costs.seconds(workload) or self._estimated_seconds(workload)

    def _estimated_seconds(self, workload: Workload) -> float:
        return self.runner.costs.seconds_by_analogy(workload, self._target.costs)

    def _start(self, draft: Draft) -> bool:
        """False if the draft model has no room for the sequence."""
        sequence, cache, disk = self._as_read(draft.sequence), self.runner.cache, self.runner.disk
        num_positions = self.runner.model.num_positions
        if not (state := self._states.get(draft.sequence)):
            state = self._states[draft.sequence] = _State(cache.new_table(sequence))
        state.keep_accepted()
        cache.slide_windows(state.table)
        positions = sequence.positions(state.table.num_computed, len(sequence))
        room = min(
            self.runner.capacity.sequence_length + 1 - len(sequence),
            num_positions - positions[-1],
            cache.max_draft_tokens,
        )
        draft.limit = min(draft.limit, room) if room > 0 and max(positions) < num_positions else 0
        if sequence.encoder_length > cache.layout.encoder_length:
            draft.limit = 0
        if disk and draft.limit and state.table.is_empty:
            draft.limit = draft.limit if disk.restore(state.table, len(sequence) - 1, disk.deadline()) else 0
        if draft.limit and state.table.is_empty:
            cache.reuse_prefix(state.table, len(sequence) - 1)
        if draft.limit and not cache.reserve(state.table, len(sequence) + draft.limit - 1):
            draft.limit = 0
        self.runner.run_encoder([state.table])
        return draft.is_open

    def _advance(self, drafts: list[Draft]) -> list[Draft]:
        """One pass, as far as the rows allow. Returns the drafts that are still catching up or found no row."""
        spans: dict[Draft, Span] = {}
        num_rows = self.runner.capacity.num_rows
        for draft in drafts:
            if not num_rows:
                break
            if span := self._next_span(draft, num_rows):
                spans[draft], num_rows = span, num_rows - len(span.token_ids)
            else:
                draft.limit = len(draft.tokens)
        sampled = self._run(spans) if spans else {}
        for draft, token in sampled.items():
            if isinstance(token, PendingToken):
                draft.tokens.append(token)
                draft.confidences.append(0.0)
            elif token.error or token.token_id >= self._vocab_size:
                draft.limit = len(draft.tokens)
            else:
                draft.tokens.append(token.token_id)
                draft.confidences.append(math.exp(token.logprob))
        return [draft for draft in drafts if draft.is_open and draft not in sampled]

    def _run(self, spans: dict[Draft, Span]) -> dict[Draft, SampledToken | PendingToken]:
        """The next token of each draft that has caught up with its sequence. A GPU feeds it on without a wait."""
        start = time.perf_counter()
        result = self._forward(spans)
        self._num_passes += 1
        caught_up = [draft for draft, span in spans.items() if span.num_logits]
        metadata = [
            draft.sequence.sampler.for_next_token(row, draft.sequence.token_ids, draft.tokens, for_draft=True)
            for row, draft in enumerate(caught_up)
        ]
        tokens: Sequence[SampledToken | PendingToken] = (
            result.sample_later(metadata, self._vocab_size)
            if result.is_queued
            else self.runner.sample(result, metadata)
        )
        if tokens:
            seconds = max(0.0, time.perf_counter() - start - (0 if result.is_queued else self.runner.pass_seconds))
            self._sampling_seconds += 0.1 * (seconds / len(tokens) - self._sampling_seconds)
        for table in (self._states[draft.sequence].table for draft in spans):
            if self.runner.disk:
                self.runner.disk.save(table)
            self.runner.cache.slide_windows(table)
        return dict(zip(caught_up, tokens, strict=True))

    def _next_span(self, draft: Draft, max_rows: int) -> Span | None:
        """None if a sliding-window group has no page for it."""
        state, cache = self._states[draft.sequence], self.runner.cache
        table, sequence = state.table, state.table.sequence
        if draft.tokens:
            index = len(sequence) + len(draft.tokens) - 1
            if cache.extend(table, index + 1) <= index:
                return None
            state.draft_tokens += draft.tokens[-1:] if self._reuses_draft_rows else ()
            return cache.with_state(table, span_of(table, index, draft.tokens[-1:], 1), 0)
        start, stop = table.num_computed, cache.extend(table, min(len(sequence), table.num_computed + max_rows))
        if start == stop:
            return None
        table.num_computed = stop
        cache.publish(table, stop)
        # A token that only the target has is read as token 0. That can spoil a draft, and nothing else.
        ids = [token if token < self._vocab_size else 0 for token in sequence.token_ids[start:stop]]
        return cache.with_state(table, span_of(table, start, ids, int(stop == len(sequence))), len(ids))
