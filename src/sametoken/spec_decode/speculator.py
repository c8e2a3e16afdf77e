"""The simplest `Proposer`: it always drafts the same number of tokens."""

from collections.abc import Mapping, Sequence

from ..engine.cost_model import Workload
from ..engine.sequence import TokenSequence
from .draft_model import ModelDrafter
from .drafter import Draft, Drafter, GuardedDrafter

_MIN_FREE_CONFIDENCE = 0.5


class Speculator:
    """Takes up to `length` tokens from the first drafter that has any. Lookup must be fairly sure of its first."""

    def __init__(self, drafters: Sequence[Drafter], vocab_size: int, length: int) -> None:
        self.drafters = drafters
        self.model_runners = [drafter.runner for drafter in drafters if isinstance(drafter, ModelDrafter)]
        self._guards = [GuardedDrafter(drafter, vocab_size) for drafter in drafters]
        self._length = length if drafters else 0

    def propose(
        self, room: Mapping[TokenSequence, int], max_rows: int, workload: Workload, *, has_queue: bool
    ) -> dict[TokenSequence, list[int]]:
        limits = {}
        for sequence, num_tokens in room.items():
            if limit := min(self._length, num_tokens, max_rows):
                limits[sequence], max_rows = limit, max_rows - limit
        proposals: dict[TokenSequence, list[int]] = {}
        for guard in self._guards:
            drafts = [Draft(sequence, limit) for sequence, limit in limits.items() if sequence not in proposals]
            while unfinished := [draft for draft in drafts if draft.is_open]:
                guard.extend(unfinished)
            least = _MIN_FREE_CONFIDENCE if guard.is_free else 0
            proposals |= {d.sequence: d.tokens for d in drafts if d.tokens and d.confidences[0] >= least}
        return proposals

    def release(self, sequence: TokenSequence) -> None:
        for guard in self._guards:
            guard.release(sequence)

    def clear(self) -> None:
        for guard in self._guards:
            guard.clear()
