"""The drafter protocol, and the guard that every drafter runs behind."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..backends.sampling import PendingToken, num_known
from ..engine.sequence import TokenSequence
from ..utils.faults import FaultLog


@dataclass(eq=False)
class Draft:
    """One drafter's proposal for one sequence in one step."""

    sequence: TokenSequence
    limit: int  # a drafter that cannot go on lowers it
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """From 0 to 1: the drafter's own idea of each token's probability, given that those before it are right.

    That of a `PendingToken` means nothing until `settle`.
    """

    def settle(self) -> None:
        """Replace its pending tokens, which the step that checked them has brought back."""
        for index in range(num_known(self.tokens), len(self.tokens)):
            if isinstance(token := self.tokens[index], PendingToken):
                sampled = token.result()
                self.tokens[index] = token.token_id()
                self.confidences[index] = 0.0 if sampled.error else math.exp(sampled.logprob)

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.limit


class Drafter(Protocol):
    is_free: bool
    """Whether it costs so little that it can be asked about every sequence in every step."""

    def extend(self, drafts: Sequence[Draft]) -> None:
        """Add one draft token or more to each open draft, or lower its limit."""

    def extend_seconds(self, num_drafts: int, context: float) -> float:
        """The expected cost of `extend` for sequences that it has kept up with, which have `context` tokens in all."""

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        """The expected cost of reading what it has not seen of a sequence."""

    def release(self, sequence: TokenSequence) -> None:
        """The sequence has ended or was preempted. It may be one that the drafter never saw."""

    def clear(self) -> None:
        """Forget the contents of released sequences."""


class GuardedDrafter:
    """A draft is cut at its limit or its first invalid token or confidence. A drafter that raises is retired."""

    def __init__(self, drafter: Drafter, vocab_size: int) -> None:
        self.is_free = drafter.is_free
        self._drafter, self._vocab_size = drafter, vocab_size
        self._faults = FaultLog("a drafter failed and is no longer used. Outputs are not affected.")

    @property
    def has_failed(self) -> bool:
        return self._faults.has_failed

    def extend(self, drafts: Sequence[Draft]) -> None:
        """Afterwards each draft is longer or closed."""
        before = [(len(draft.tokens), draft.limit) for draft in drafts]
        if not self.has_failed:
            with self._faults:
                self._drafter.extend(drafts)
        for draft, (count, limit) in zip(drafts, before, strict=True):
            num_rated = len(list(itertools.takewhile(_is_probability, draft.confidences[count:limit])))
            end = count + len(valid_prefix(draft.tokens[count : count + num_rated], self._vocab_size))
            draft.limit = min(draft.limit, limit) if count < end == len(draft.tokens) else end
            del draft.tokens[end:], draft.confidences[end:]

    def extend_seconds(self, num_drafts: int, context: float) -> float:
        return self._estimate(lambda: self._drafter.extend_seconds(num_drafts, context))

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        return self._estimate(lambda: self._drafter.catch_up_seconds(sequence))

    def release(self, sequence: TokenSequence) -> None:
        """A retired drafter is told too, so that it frees what it holds."""
        with self._faults:
            self._drafter.release(sequence)

    def clear(self) -> None:
        with self._faults:
            self._drafter.clear()

    def _estimate(self, seconds_of: Callable[[], float]) -> float:
        """It is finite and not negative. A retired drafter does nothing, which costs nothing."""
        if not self.has_failed:
            with self._faults:
                if not math.isfinite(seconds := seconds_of()):
                    raise ValueError(f"it expects to take {seconds} seconds")
                return max(seconds, 0.0)
        return 0.0


def valid_prefix(tokens: Iterable[int], vocab_size: int) -> list[int]:
    """The tokens before the first that is not an id of the vocabulary."""
    return list(itertools.takewhile(lambda token: _is_id(token, vocab_size), tokens))


def _is_id(token: object, vocab_size: int) -> bool:
    if type(token) is int:
        return 0 <= token < vocab_size
    return isinstance(token, PendingToken) and token.limit <= vocab_size


def _is_probability(value: object) -> bool:
    return isinstance(value, float | int) and 0 <= value <= 1
