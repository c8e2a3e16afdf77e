"""Which tokens may come next. The engine applies these to each row that it verifies, so drafts change nothing."""

from collections.abc import Iterable

import numpy as np

from ..backends.choice import Choice
from ..sampling.rules import LogitRow, Rules
from .vocabulary import Vocabulary


class OneOf(Rules):
    def __init__(self, token_ids: Iterable[int]) -> None:
        self._token_ids = list(token_ids)

    def restrict(self, choice: Choice, row: LogitRow) -> Choice:
        allowed = np.zeros(row.width, bool)
        allowed[self._token_ids] = True
        return choice._replace(allowed=allowed)

    def commit(self, token_id: int) -> bool:
        return False


class TranscriptRules(Rules):
    """With timestamps, the output is a run of segments, each a timestamp, text and a later timestamp."""

    def __init__(self, vocabulary: Vocabulary, *, timestamps: bool) -> None:
        self._vocabulary, self._timestamps = vocabulary, timestamps
        self._is_first, self._is_open, self._has_text = True, False, False
        self._earliest = vocabulary.first_timestamp

    def restrict(self, choice: Choice, row: LogitRow) -> Choice:
        tokens, first, allowed = self._vocabulary, self._vocabulary.first_timestamp, np.ones(row.width, bool)
        allowed[tokens.suppressed] = allowed[tokens.end + 1 : self._earliest] = False
        if self._is_first:
            allowed[tokens.suppressed_first] = False
        if not self._timestamps or (self._is_open and not self._has_text):
            allowed[first:] = False
            return choice._replace(allowed=allowed)
        if self._is_first:
            allowed[:first] = allowed[first + tokens.max_initial_timestamp + 1 :] = False
        elif not self._is_open:
            allowed[: tokens.end] = False
        return choice._replace(allowed=allowed, tail=first)

    def commit(self, token_id: int) -> bool:
        self._is_first, self._has_text = False, token_id < self._vocabulary.first_timestamp
        if not self._has_text:
            self._is_open = not self._is_open
            self._earliest = token_id + self._is_open
        return False
