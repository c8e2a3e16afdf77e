"""Reads one window's output: where its segments lie, and whether it can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..backends.choice import Pick
from ..models.mel import SAMPLES_PER_ROW
from .vocabulary import Vocabulary

_LEAST_MEAN_LOGPROB = -1.0
_MOST_REPETITION = 2.4
_RUN = 4  # tokens


class Piece(NamedTuple):
    start: int  # in samples from the window's start
    end: int
    picks: Sequence[Pick]


@dataclass(frozen=True)
class Attempt:
    picks: Sequence[Pick]  # the end token included, unless the context ran out
    temperature: float
    vocabulary: Vocabulary

    @property
    def mean_logprob(self) -> float:
        return math.fsum(pick.logprob for pick in self.picks) / len(self.picks)

    @property
    def is_confident(self) -> bool:
        return self.mean_logprob >= _LEAST_MEAN_LOGPROB

    @property
    def repeats_itself(self) -> bool:
        """Counted in runs of tokens. The usual measure, zlib's compression ratio, differs between builds of zlib."""
        text = [pick.token_id for pick in self.picks if pick.token_id < self.vocabulary.end]
        runs = [tuple(text[index : index + _RUN]) for index in range(len(text) - _RUN + 1)]
        return len(runs) > _MOST_REPETITION * (len(set(runs)) + _RUN)

    def split(self, num_samples: int) -> tuple[list[Piece], int]:
        """The segments, and how many samples they account for. One that the window's end cuts is left to the next."""
        has_ended = self.picks[-1].token_id == self.vocabulary.end
        picks, first = self.picks[: len(self.picks) - has_ended], self.vocabulary.first_timestamp
        marks = [
            (index, min((pick.token_id - first) * SAMPLES_PER_ROW, num_samples))
            for index, pick in enumerate(picks)
            if pick.token_id >= first
        ]
        pairs = zip(marks[::2], marks[1::2], strict=False)
        pieces = [Piece(start, end, picks[opening : closing + 1]) for (opening, start), (closing, end) in pairs]
        if not pieces:
            return [Piece(marks[0][1] if marks else 0, num_samples, picks)], num_samples
        return pieces, num_samples if has_ended and len(marks) % 2 == 0 else pieces[-1].end
