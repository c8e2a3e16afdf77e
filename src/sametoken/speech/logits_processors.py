"""Whisper's rules on which token may come next."""

import copy

import numpy as np

from ..backends.sampling import SamplingMetadata
from ..sampling.logits_processor import LogitsProcessor, LogitsRow
from .vocabulary import Vocabulary


class TimestampLogitsProcessor(LogitsProcessor):
    """With timestamps, the output is a run of segments, each a timestamp, text and a later timestamp.

    The model leaves a segment that seems cut off to the next window, by opening it and giving it no text. It may not
    do so in the first `whole_rows`.
    """

    def __init__(self, vocabulary: Vocabulary, *, timestamps: bool, whole_rows: int = 0) -> None:
        self._vocabulary, self._timestamps, self._whole_rows = vocabulary, timestamps, whole_rows
        self._is_first, self._is_open, self._has_text, self._must_go_on = True, False, False, False
        self._earliest = vocabulary.first_timestamp

    def fork(self) -> LogitsProcessor:
        return copy.copy(self)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        tokens, first, allowed = self._vocabulary, self._vocabulary.first_timestamp, np.ones(logits.vocab_size, bool)
        allowed[tokens.suppressed] = allowed[tokens.end + 1 : self._earliest] = False
        if self._is_first:
            allowed[tokens.suppressed_first] = False
        if not self._timestamps or (self._is_open and not self._has_text):
            allowed[first:] = False
            allowed[tokens.end] &= not self._must_go_on
            return metadata._replace(allowed=allowed)
        if self._is_first:
            allowed[:first] = allowed[first + tokens.max_initial_timestamp + 1 :] = False
        elif not self._is_open:
            allowed[: tokens.end] = False
        return metadata._replace(allowed=allowed, tail=first)

    def commit(self, token_id: int) -> bool:
        self._must_go_on = not self._is_first and 0 <= token_id - self._vocabulary.first_timestamp < self._whole_rows
        self._is_first, self._has_text = False, token_id < self._vocabulary.first_timestamp
        if not self._has_text:
            self._is_open = not self._is_open
            self._earliest = token_id + self._is_open
        return False
