"""One sequence's share of a step, and how its tokens are sampled and accepted.

Each token is sampled exactly as it would be with no draft. If it is the draft token, the next row was computed from the
right input, and the request goes on to it. Where waiting is costly, the later rows are sampled ahead, as if the draft
will be accepted.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import PassResult, Span
from ..backends.sampling import PendingToken, SampledToken, SamplingMetadata, known
from ..sampling.logits_processor import LogitsRow
from .alignment import prefetch_queries, read_queries
from .model_runner import span_of
from .request_state import RequestState, Schedulable


@dataclass(eq=False)
class Scheduled:
    """`count` of the sequence's own tokens, then its draft."""

    state: RequestState
    item: Schedulable
    count: int
    draft: list[int] = field(default_factory=list)
    logit_rows: range = range(0)
    end_row: int = 0  # after its last, among the rows of all the step's tokens
    num_undecided: int = 0  # draft tokens that keep their pages, because the caller has yet to accept or reject them
    _depth: int = 0  # draft tokens that have been accepted
    _to_resample: SamplingMetadata | None = None  # the next row, if it was sampled ahead with the wrong mask

    def span(self) -> Span:
        table = self.item.table
        start, stop = table.num_computed, table.num_computed + self.count
        num_logits = max(0, stop - self.item.first_logit_index) + len(self.draft)
        return span_of(table, start, table.sequence.token_ids[start:stop] + self.draft, num_logits)

    def prefetch_queries(self, result: PassResult) -> None:
        if (source := self.state.request.encoder_input) and source.alignment_heads:
            prefetch_queries(result, range(self.end_row - len(self.logit_rows), self.end_row), source.alignment_heads)

    def keep_queries(self, result: PassResult, logit_row: int) -> None:
        if (source := self.state.request.encoder_input) and source.alignment_heads:
            row = self.end_row - (self.logit_rows.stop - logit_row)
            self.state.queries.append(read_queries(result, row, source.alignment_heads))

    def next_rows(self, result: PassResult, vocab_size: int) -> list[SamplingMetadata]:
        """How to sample the next token, and those after it that are worth sampling ahead."""
        first, self._to_resample = self._to_resample or self._metadata(result, vocab_size), None
        return [first, *self._rows_ahead(first, vocab_size)] if result.is_queued else [first]

    def accept(
        self, result: PassResult, vocab_size: int, rows: Sequence[SamplingMetadata], tokens: Sequence[SampledToken]
    ) -> bool:
        """Commits the tokens of `next_rows` as far as they agree with the draft. Returns whether more are due."""
        state = self.state
        for index, token in enumerate(tokens):
            if index and state.request.logits_processor:  # the real processor must confirm its fork's mask
                metadata = self._metadata(result, vocab_size)
                if not _restrict_alike(metadata, rows[index]):
                    self._to_resample = metadata
                    return True
            if state.finish_reason:  # scoring its prompt in this step has failed
                return False
            self.keep_queries(result, self.logit_rows[self._depth])
            state.add_token(token)
            if self._depth == len(self.draft) or known(self.draft[self._depth]) != token.token_id:
                return False
            state.accepted += 1
            if state.finish_reason:
                return False
            state.table.num_computed += 1
            self._depth += 1
        return True

    def _metadata(self, result: PassResult, vocab_size: int) -> SamplingMetadata:
        sequence, row = self.state.sequence, self.logit_rows[self._depth]
        metadata = sequence.sampler.for_next_token(row, sequence.token_ids)
        if processor := self.state.request.logits_processor:
            return processor.process(metadata, LogitsRow(vocab_size, functools.partial(result.read, "logits", row)))
        return metadata

    def _rows_ahead(self, metadata: SamplingMetadata, vocab_size: int) -> Iterator[SamplingMetadata]:
        """A mask or a ban cannot follow a token that is still pending. Its row waits for the first answers."""
        sequence, processor, fork = self.state.sequence, self.state.request.logits_processor, None
        draft = self.draft[self._depth :]
        if self._depth:
            draft = list(map(known, draft))
        for count, token_id in enumerate(draft, 1):
            if isinstance(token_id, PendingToken) and (processor or sequence.sampler.has_bans):
                return
            if metadata.allowed is not None and not metadata.allowed[token_id]:
                return
            if processor and (not (fork := fork or processor.fork()) or fork.commit(token_id)):
                return
            metadata = sequence.sampler.for_next_token(metadata.row + 1, sequence.token_ids, draft[:count])
            if fork:
                metadata = fork.process(metadata, LogitsRow(vocab_size, _no_logits))
            yield metadata


def _no_logits() -> NDArray[np.float32]:
    raise TypeError("the fork of a logits processor cannot read logits")


def _restrict_alike(one: SamplingMetadata, other: SamplingMetadata) -> bool:
    if one.adjusted is not None or one.tail != other.tail:
        return False
    if one.allowed is None or other.allowed is None:
        return one.allowed is other.allowed
    return np.array_equal(one.allowed, other.allowed)
