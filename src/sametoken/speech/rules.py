"""Which tokens may come next. The engine applies these to each row that it verifies, so drafts change nothing."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ..sampling.rules import Rules
from .vocabulary import Vocabulary

_HALVINGS = 12


class OneOf(Rules):
    def __init__(self, token_ids: Iterable[int]) -> None:
        self._token_ids = list(token_ids)

    def adjust(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        scores = np.full_like(logits, -np.inf)
        scores[self._token_ids] = logits[self._token_ids]
        return scores

    def commit(self, token_id: int) -> bool:
        return False


class TranscriptRules(Rules):
    """With timestamps, the output is a run of segments, each a timestamp, text and a later timestamp."""

    def __init__(self, vocabulary: Vocabulary, *, timestamps: bool) -> None:
        self._vocabulary, self._timestamps = vocabulary, timestamps
        self._is_first, self._is_open, self._has_text = True, False, False
        self._earliest = vocabulary.first_timestamp

    def adjust(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        tokens, first = self._vocabulary, self._vocabulary.first_timestamp
        logits[tokens.suppressed] = logits[tokens.end + 1 : self._earliest] = -np.inf
        if self._is_first:
            logits[tokens.suppressed_first] = -np.inf
        if not self._timestamps or (self._is_open and not self._has_text):
            logits[first:] = -np.inf
            return logits
        if self._is_first:
            logits[:first] = logits[first + tokens.max_initial_timestamp + 1 :] = -np.inf
        elif not self._is_open:
            logits[: tokens.end] = -np.inf
        if _outweigh(logits[first:], float(logits[:first].max())):
            logits[:first] = -np.inf
        return logits

    def commit(self, token_id: int) -> bool:
        self._is_first, self._has_text = False, token_id < self._vocabulary.first_timestamp
        if not self._has_text:
            self._is_open = not self._is_open
            self._earliest = token_id + self._is_open
        return False


def _outweigh(logits: NDArray[np.float32], rival: float) -> bool:
    """Whether these are together likelier than one other token. `np.exp` and `np.sum` differ between CPUs."""
    if not math.isfinite(rival) or not -30 < float(logits.max()) - rival <= 0:
        return float(logits.max()) > rival
    small = np.maximum(logits.astype(np.float64) - rival, -64) / 2**_HALVINGS
    odds = 1 + small * (1 + small * (1 / 2 + small / 6))
    for _ in range(_HALVINGS):
        odds *= odds
    return math.fsum(odds.tolist()) > 1
