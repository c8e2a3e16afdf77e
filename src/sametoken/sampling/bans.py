"""Tokens that may not come next, by transformers' rules. They follow from the history alone, so drafts obey them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..inputs import ResolvedParams


class Bans:
    """Holds the bans that depend on the last tokens: bad words, and n-grams that must not repeat."""

    def __init__(self, params: ResolvedParams, prompt: Sequence[int]) -> None:
        """`prompt` is what the caller gave, which for an encoder-decoder is the encoder's input."""
        self._ngram_size = params.no_repeat_ngram_size
        size = params.encoder_no_repeat_ngram_size
        prompt_ngrams = (prompt[start : start + size] for start in range(len(prompt) - size + 1)) if size else ()
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)
        """For each run of tokens, those that may not follow it."""
        for *start, last in (*params.bad_words_ids, *prompt_ngrams):
            self._endings[tuple(start)].add(last)
        self._lengths = {len(start) for start in self._endings}

    def __bool__(self) -> bool:
        return bool(self._ngram_size or self._endings)

    def after(self, history: Sequence[int]) -> Iterable[int]:
        for length in self._lengths:
            yield from self._endings.get(tuple(history[len(history) - length :]), ()) if length <= len(history) else ()
        if 0 < self._ngram_size <= len(history):
            yield from _repeats(np.asarray(history), self._ngram_size)


def _repeats(tokens: np.ndarray, size: int) -> list[int]:
    """The tokens that would complete an n-gram which has occurred before."""
    starts = np.arange(len(tokens) - size + 1)
    for offset, token in enumerate(tokens[len(tokens) - size + 1 :]):
        if not len(starts := starts[tokens[starts + offset] == token]):
            break
    return list(map(int, np.unique(tokens[starts + size - 1])))
