"""The drafter protocol, and the guard that the engine puts around drafters."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice, takewhile
from typing import Protocol

from ..runtime.sequence import TokenSequence

_log = logging.getLogger("sametoken")


class Drafter(Protocol):
    def propose(self, limits: Mapping[TokenSequence, int]) -> Mapping[TokenSequence, list[int]]:
        """Up to `limit` next tokens for each sequence. A sequence may be left out."""

    def release(self, sequence: TokenSequence) -> None:
        """The sequence has ended or was preempted. It may be one that the drafter never saw."""

    def clear(self) -> None:
        """Forget what was learnt from released sequences."""


class Drafters:
    """Asks each drafter in turn about the sequences that have no proposal yet, and trusts none of them."""

    def __init__(self, drafters: Sequence[Drafter], vocab_size: int) -> None:
        self.members = list(drafters)
        self._working = list(drafters)
        self._vocab_size = vocab_size

    def propose(self, limits: Mapping[TokenSequence, int]) -> dict[TokenSequence, list[int]]:
        proposals: dict[TokenSequence, list[int]] = {}
        for drafter in list(self._working):
            open_limits = {sequence: limit for sequence, limit in limits.items() if sequence not in proposals}
            try:
                answers = drafter.propose(open_limits) if open_limits else {}
                for sequence, limit in open_limits.items():
                    if tokens := list(takewhile(self._is_token, islice(answers.get(sequence, ()), limit))):
                        proposals[sequence] = tokens
            except Exception:
                _log.exception("sametoken: a drafter failed and is no longer used. Outputs are not affected.")
                self._working.remove(drafter)
        return proposals

    def release(self, sequence: TokenSequence) -> None:
        for drafter in self.members:
            drafter.release(sequence)

    def clear(self) -> None:
        for drafter in self.members:
            drafter.clear()

    def _is_token(self, token_id: object) -> bool:
        return isinstance(token_id, int) and 0 <= token_id < self._vocab_size
