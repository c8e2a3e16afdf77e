"""Ends a thought that has used up its tokens, so that the model goes on to its answer."""

import codecs
import copy

from ..backends.sampling import SamplingMetadata
from ..sampling.logits_processor import AllowedTokens, LogitsProcessor, LogitsRow
from .thinking import AnswerFinder, Thinking
from .tokenizer import Tokenizer


class ThinkingBudget(LogitsProcessor):
    """Once `budget` tokens are out and the thought is still open, only its closing mark may follow."""

    def __init__(self, budget: int, thinking: Thinking, tokenizer: Tokenizer, grammar: LogitsProcessor | None) -> None:
        self._budget, self._tokenizer, self._grammar = budget, tokenizer, grammar
        self._finder, self._decoder = AnswerFinder(thinking), codecs.getincrementaldecoder("utf-8")("replace")
        self._mark = tokenizer.encode_continuation(thinking.markup.end_think)
        self._num_written = 0  # of the mark's tokens, at the end of the output

    def fork(self) -> LogitsProcessor | None:
        other, grammar = copy.copy(self), self._grammar and self._grammar.fork()
        vars(other).update(_finder=copy.deepcopy(self._finder), _decoder=copy.copy(self._decoder), _grammar=grammar)
        return None if self._grammar and not grammar else other

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        if self._grammar:
            metadata = self._grammar.process(metadata, logits)
            self.error = self._grammar.error
        is_within_character = bool(self._decoder.getstate()[0])
        if metadata.output_index < self._budget or not self._finder.is_in_thought or is_within_character:
            return metadata
        forced = self._mark[self._num_written]
        is_allowed = metadata.allowed is None or metadata.allowed[forced]
        return AllowedTokens([forced]).process(metadata, logits) if is_allowed else metadata

    def commit(self, token_id: int) -> bool:
        self._finder.feed(self._decoder.decode(self._tokenizer.bytes_of(token_id)))
        goes_on = token_id == self._mark[self._num_written]
        self._num_written = (self._num_written + 1 if goes_on else int(token_id == self._mark[0])) % len(self._mark)
        return bool(self._grammar and self._grammar.commit(token_id))
