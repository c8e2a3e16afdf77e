"""The drafter protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..runtime.sequence import TokenSequence


@dataclass(eq=False)
class Draft:
    """One drafter's guesses for one sequence in one step."""

    sequence: TokenSequence
    limit: int  # a drafter that cannot go on lowers it
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """From 0 to 1: the drafter's own idea of each token's chance, given that those before it are right."""

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.limit


class Drafter(Protocol):
    is_free: bool
    """Whether it costs so little that it can be asked about every sequence in every step."""

    def extend(self, drafts: Sequence[Draft]) -> None:
        """Add one guess or more to each open draft, or lower its limit."""

    def extend_seconds(self, num_drafts: int) -> float:
        """The expected cost of `extend` for sequences that it has kept up with."""

    def catch_up_seconds(self, sequence: TokenSequence) -> float:
        """The expected cost of reading what it has not seen of a sequence."""

    def release(self, sequence: TokenSequence) -> None:
        """The sequence has ended or was preempted. It may be one that the drafter never saw."""

    def clear(self) -> None:
        """Forget the contents of released sequences."""
