"""Reads one window's output: where its segments lie, and whether it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.sampling import SampledToken
from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW
from .vocabulary import Vocabulary

_MOST_REPETITION = 2.4
_RUN = 4  # tokens
_SLOW_TOKEN, _SPARE_SAMPLES = SAMPLE_RATE // 3, 3 * SAMPLE_RATE


class Piece(NamedTuple):
    start: int  # in samples from the window's start
    end: int
    tokens: Sequence[SampledToken]
    first_index: int = 0  # of those, in the attempt


@dataclass(frozen=True, eq=False)
class Attempt:
    tokens: Sequence[SampledToken]  # the end token included, unless the context ran out
    temperature: float
    vocabulary: Vocabulary
    token_ends: Sequence[int] = ()  # in samples from the window's start, if the tokens were aligned

    @property
    def is_cut_short(self) -> bool:
        """Whether the context ran out before any segment had ended, so that no later window takes up the rest."""
        ids = [token.token_id for token in self.tokens]
        return ids[-1] != self.vocabulary.end and sum(each >= self.vocabulary.first_timestamp for each in ids) < 2

    @property
    def mean_logprob(self) -> float:
        return math.fsum(token.logprob for token in self.tokens) / len(self.tokens)

    @property
    def repeats_itself(self) -> bool:
        """Counted in runs of tokens. The usual measure, zlib's compression ratio, differs between builds of zlib."""
        text = [token.token_id for token in self.tokens if token.token_id < self.vocabulary.end]
        runs = [tuple(text[index : index + _RUN]) for index in range(len(text) - _RUN + 1)]
        return len(runs) > _MOST_REPETITION * (len(set(runs)) + _RUN)

    def is_sparse(self, num_samples: int) -> bool:
        """Whether a segment lasts seconds longer than slow speech would, so that it may have passed over some."""
        pieces, _ = self.split(num_samples)
        return any(each.end - each.start > _SLOW_TOKEN * len(each.tokens) + _SPARE_SAMPLES for each in pieces)

    def split(self, num_samples: int) -> tuple[list[Piece], int]:
        """The segments, and how many samples they account for. One that the window's end cuts is left to the next."""
        has_ended = self.tokens[-1].token_id == self.vocabulary.end
        tokens, first = self.tokens[: len(self.tokens) - has_ended], self.vocabulary.first_timestamp
        marks = [
            (index, min((token.token_id - first) * SAMPLES_PER_ROW, num_samples))
            for index, token in enumerate(tokens)
            if token.token_id >= first
        ]
        pairs = zip(marks[::2], marks[1::2], strict=False)
        pieces = [Piece(start, end, tokens[at : closing + 1], at) for (at, start), (closing, end) in pairs]
        if not pieces:
            return [Piece(marks[0][1] if marks else 0, num_samples, tokens)], num_samples
        return pieces, num_samples if has_ended and len(marks) % 2 == 0 else pieces[-1].end
