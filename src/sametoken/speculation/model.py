"""Drafts with a smaller model, batched over all sequences and with a cache of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..backends.interface import Span
from ..runtime.pages import PageTable
from ..runtime.runner import Runner, span_of
from ..runtime.sequence import TokenSequence


@dataclass(eq=False)
class _Draft:
    table: PageTable
    limit: int = 0
    tokens: list[int] = field(default_factory=list)
    guesses_cached: list[int] = field(default_factory=list)  # those that lie in the cache after `table.num_computed`

    def keep_right_guesses(self) -> None:
        """The last committed token always stays to be computed, since its logits are needed."""
        committed = self.table.sequence.token_ids[self.table.num_computed : -1]
        for guess, token in zip(self.guesses_cached, committed, strict=False):
            if guess != token:
                break
            self.table.num_computed += 1
        self.guesses_cached = []


class ModelDrafter:
    def __init__(self, runner: Runner, target_vocab_size: int) -> None:
        self.runner = runner
        self._vocab_size = min(runner.architecture.vocab_size, target_vocab_size)
        self._drafts: dict[TokenSequence, _Draft] = {}

    def propose(self, limits: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        drafts = [draft for sequence, limit in limits.items() if (draft := self._prepare(sequence, limit))]
        active = drafts
        while active:
            self._advance(active)
            active = [draft for draft in active if len(draft.tokens) < draft.limit]
        return {draft.table.sequence: draft.tokens for draft in drafts}

    def release(self, sequence: TokenSequence) -> None:
        if draft := self._drafts.pop(sequence, None):
            draft.keep_right_guesses()
            self.runner.pool.release(draft.table)

    def clear(self) -> None:
        self.runner.pool.forget_prefixes()

    def _prepare(self, sequence: TokenSequence, limit: int) -> _Draft | None:
        """None if the draft model has no room for the sequence."""
        draft = self._drafts.setdefault(sequence, _Draft(PageTable(sequence)))
        draft.keep_right_guesses()
        positions = sequence.positions(draft.table.num_computed, len(sequence))
        num_positions = self.runner.architecture.num_positions
        draft.limit = min(
            limit, self.runner.capacity.sequence_length + 1 - len(sequence), num_positions - positions[-1]
        )
        draft.tokens = []
        if draft.limit <= 0 or max(positions) >= num_positions:
            return None
        if not draft.table.pages:
            self.runner.pool.reuse(draft.table, len(sequence) - 1)
        return draft if self.runner.pool.reserve(draft.table, len(sequence) + draft.limit - 1) else None

    def _advance(self, drafts: list[_Draft]) -> None:
        """One pass: each draft catches up with its sequence, as far as the rows allow, or guesses one more token."""
        spans: list[Span] = []
        guessing: list[_Draft] = []
        num_rows = self.runner.capacity.num_rows
        for draft in drafts:
            if not num_rows:
                break
            spans.append(self._next_span(draft, num_rows))
            num_rows -= len(spans[-1].token_ids)
            guessing += [draft] * spans[-1].num_logits
        logits = self.runner.run(spans)
        choices = [
            draft.table.sequence.sampler.choice(row, draft.table.sequence.token_ids + draft.tokens, for_draft=True)
            for row, draft in enumerate(guessing)
        ]
        for draft, pick in zip(guessing, self.runner.backend.choose(logits, choices), strict=True):
            if pick.error or pick.token_id >= self._vocab_size:
                draft.limit = 0
            else:
                draft.tokens.append(pick.token_id)

    def _next_span(self, draft: _Draft, max_rows: int) -> Span:
        table, sequence = draft.table, draft.table.sequence
        if draft.tokens:
            draft.guesses_cached.append(draft.tokens[-1])
            return span_of(table, len(sequence) + len(draft.tokens) - 1, draft.tokens[-1:], 1)
        start, table.num_computed = table.num_computed, min(len(sequence), table.num_computed + max_rows)
        self.runner.pool.publish(table, table.num_computed)
        # A token that only the target has is read as token 0. That can spoil a guess, and nothing else.
        known = [token if token < self._vocab_size else 0 for token in sequence.token_ids[start : table.num_computed]]
        return span_of(table, start, known, int(table.num_computed == len(sequence)))
