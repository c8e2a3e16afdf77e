"""Learns the acceptance probability of one drafter's tokens."""

from dataclasses import dataclass, field

from ..backends.sampling import PendingToken
from ..engine.sequence import TokenSequence
from .drafter import Draft

_NUM_BINS = 10
_PRIOR_RATE = 0.65
_PRIOR_WEIGHT = 4  # in draft tokens, as are the next three
_SHARED_MEMORY = 300
_OWN_MEMORY = 30
_OWN_SHRINKAGE = 12


@dataclass
class _MovingAverage:
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, memory: float) -> None:
        self.total, self.weight = self.total * (1 - 1 / memory) + value, self.weight * (1 - 1 / memory) + 1

    def toward(self, prior: float, prior_weight: float) -> float:
        return (self.total + prior * prior_weight) / (self.weight + prior_weight)


@dataclass
class _Record:
    """How far one sequence's acceptance lies above the overall rate, and above its confidence bins' rates."""

    over_rate: _MovingAverage = field(default_factory=_MovingAverage)
    over_bins: _MovingAverage = field(default_factory=_MovingAverage)
    pending: tuple[int, Draft] | None = None  # the sequence's length, and the draft tokens made at it


class AcceptanceEstimator:
    """Drafts are compared with what was then committed, so one that was never verified counts too."""

    def __init__(self) -> None:
        self._rate = _MovingAverage()
        self._bins = [_MovingAverage() for _ in range(_NUM_BINS + 1)]
        self._records: dict[TokenSequence, _Record] = {}

    def rate(self, sequence: TokenSequence) -> float:
        """The acceptance probability of a token that has not been drafted yet."""
        own = self._record(sequence).over_rate.toward(0, _OWN_SHRINKAGE)
        return _clamped(self._rate.toward(_PRIOR_RATE, _PRIOR_WEIGHT) + own)

    def accept_probs(self, draft: Draft) -> list[float]:
        """For each draft token, the probability that it and all before it are accepted."""
        own, prob, accept_probs = self._record(draft.sequence).over_bins.toward(0, _OWN_SHRINKAGE), 1.0, []
        for token, confidence in zip(draft.tokens, draft.confidences, strict=True):
            if isinstance(token, PendingToken):
                prob *= self.rate(draft.sequence)
            else:
                shared = self._calibrated(confidence)
                prob *= _clamped(shared + own * 4 * shared * (1 - shared))
            accept_probs.append(prob)
        return accept_probs

    def expect(self, draft: Draft) -> None:
        self._record(draft.sequence).pending = len(draft.sequence), draft

    def update(self, sequence: TokenSequence) -> None:
        record = self._record(sequence)
        if record.pending is None:
            return
        (start, draft), record.pending = record.pending, None
        if len(sequence) > start:  # or else its step has failed
            draft.settle()
        for draft_token, confidence, token in zip(
            draft.tokens, draft.confidences, sequence.token_ids[start:], strict=False
        ):
            is_accepted = draft_token == token
            record.over_rate.add(is_accepted - self._rate.toward(_PRIOR_RATE, _PRIOR_WEIGHT), _OWN_MEMORY)
            record.over_bins.add(is_accepted - self._calibrated(confidence), _OWN_MEMORY)
            self._rate.add(is_accepted, _SHARED_MEMORY)
            self._bin(confidence).add(is_accepted - confidence, _SHARED_MEMORY)
            if not is_accepted:
                break

    def release(self, sequence: TokenSequence) -> None:
        self.update(sequence)
        del self._records[sequence]

    def _calibrated(self, confidence: float) -> float:
        return _clamped(confidence + self._bin(confidence).toward(0, _PRIOR_WEIGHT))

    def _bin(self, confidence: float) -> _MovingAverage:
        return self._bins[int(_clamped(confidence) * _NUM_BINS)]

    def _record(self, sequence: TokenSequence) -> _Record:
        return self._records.get(sequence) or self._records.setdefault(sequence, _Record())


def _clamped(value: float) -> float:
    return min(value, 0.99) if value > 0.01 else 0.01
