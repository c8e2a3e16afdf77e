"""Drafts can change only the speed, so nothing that makes them may fail a request, whatever it raises or returns."""

from collections.abc import Mapping

from ..engine.cost_model import Workload
from ..engine.sequence import TokenSequence
from ..utils.faults import FaultLog
from .drafter import valid_prefix
from .speculator import Speculator


class GuardedProposer:
    """Drafts are cut to their room and at their first invalid token. A step in which the proposer raises has none."""

    def __init__(self, proposer: Speculator, vocab_size: int) -> None:
        self.drafters, self.model_runners = proposer.drafters, proposer.model_runners
        self.has_drafters = bool(self.drafters)
        self._proposer, self._vocab_size = proposer, vocab_size
        self._faults = FaultLog("choosing drafts failed, so a step went without. Outputs are not affected.")

    def propose(
        self, room: Mapping[TokenSequence, int], max_rows: int, workload: Workload, *, has_queue: bool
    ) -> dict[TokenSequence, list[int]]:
        drafts = {}
        with self._faults:
            for sequence, tokens in self._proposer.propose(room, max_rows, workload, has_queue=has_queue).items():
                drafts[sequence] = valid_prefix(tokens[: min(room[sequence], max_rows)], self._vocab_size)
                max_rows -= len(drafts[sequence])
        return drafts

    def release(self, sequence: TokenSequence) -> None:
        with self._faults:
            self._proposer.release(sequence)

    def clear(self) -> None:
        with self._faults:
            self._proposer.clear()
