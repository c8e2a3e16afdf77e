"""Learns how likely one drafter's guesses are to be right."""

from dataclasses import dataclass, field

from ..runtime.sequence import TokenSequence
from .drafter import Draft

_NUM_BINS = 10
_PRIOR_RATE = 0.65
_PRIOR_WEIGHT = 4  # in guesses, as are the next three
_SHARED_MEMORY = 300
_OWN_MEMORY = 30
_OWN_SHRINKAGE = 12


@dataclass
class _Mean:
    total: float = 0.0
    weight: float = 0.0

    def add(self, value: float, memory: float) -> None:
        self.total, self.weight = self.total * (1 - 1 / memory) + value, self.weight * (1 - 1 / memory) + 1

    def toward(self, prior: float, prior_weight: float) -> float:
        return (self.total + prior * prior_weight) / (self.weight + prior_weight)


@dataclass
class _Record:
    """How much better than expected one sequence has done: than the overall rate, and than its guesses' bins."""

    over_rate: _Mean = field(default_factory=_Mean)
    over_bins: _Mean = field(default_factory=_Mean)
    pending: tuple[int, Draft] | None = None  # the sequence's length, and the guesses made at it


class Acceptance:
    """Guesses are marked against what was then committed, so one that was never checked teaches something too."""

    def __init__(self) -> None:
        self._rate = _Mean()
        self._bins = [_Mean() for _ in range(_NUM_BINS + 1)]
        self._records: dict[TokenSequence, _Record] = {}

    def rate(self, sequence: TokenSequence) -> float:
        """The chance of a guess that has not been made yet."""
        own = self._record(sequence).over_rate.toward(0, _OWN_SHRINKAGE)
        return _chance(self._rate.toward(_PRIOR_RATE, _PRIOR_WEIGHT) + own)

    def chances(self, draft: Draft) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        own, chance, chances = self._record(draft.sequence).over_bins.toward(0, _OWN_SHRINKAGE), 1.0, []
        for confidence in draft.confidences:
            shared = self._calibrated(confidence)
            chance *= _chance(shared + own * 4 * shared * (1 - shared))
            chances.append(chance)
        return chances

    def expect(self, draft: Draft) -> None:
        self._record(draft.sequence).pending = len(draft.sequence), draft

    def settle(self, sequence: TokenSequence) -> None:
        record = self._record(sequence)
        if record.pending is None:
            return
        (start, draft), record.pending = record.pending, None
        for guess, confidence, token in zip(draft.tokens, draft.confidences, sequence.token_ids[start:], strict=False):
            is_right = guess == token
            record.over_rate.add(is_right - self._rate.toward(_PRIOR_RATE, _PRIOR_WEIGHT), _OWN_MEMORY)
            record.over_bins.add(is_right - self._calibrated(confidence), _OWN_MEMORY)
            self._rate.add(is_right, _SHARED_MEMORY)
            self._bin(confidence).add(is_right - confidence, _SHARED_MEMORY)
            if not is_right:
                break

    def release(self, sequence: TokenSequence) -> None:
        self.settle(sequence)
        del self._records[sequence]

    def _calibrated(self, confidence: float) -> float:
        return _chance(confidence + self._bin(confidence).toward(0, _PRIOR_WEIGHT))

    def _bin(self, confidence: float) -> _Mean:
        return self._bins[int(_chance(confidence) * _NUM_BINS)]

    def _record(self, sequence: TokenSequence) -> _Record:
        return self._records.get(sequence) or self._records.setdefault(sequence, _Record())


def _chance(value: float) -> float:
    return min(value, 0.99) if value > 0.01 else 0.01
