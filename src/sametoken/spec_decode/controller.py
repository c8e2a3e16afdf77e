"""Chooses, for each sequence in each step, a drafter and a number of draft tokens, down to none.

Everything is priced in seconds. A token is worth the time that the engine has lately needed for one. A draft token
earns that times its acceptance probability, and costs a row of the target's pass and its share of the drafter's.
Output cannot depend on any of this, so the controller is free to use clocks and history.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..engine.cost_model import CostModel, Workload
from ..engine.sequence import TokenSequence
from .acceptance import AcceptanceEstimator
from .drafter import Draft, Drafter, GuardedDrafter
from .speculator import Speculator

_MAX_LENGTH = 15
_TYPICAL_TOKENS_LEFT = 96  # an output is expected to go on for this long, or as long again as it has
_PROBE_SHARE = 0.01  # of the time, spent on trying what looks like a loss
_STEPS_BETWEEN_PROBES = (16, 384)  # the fewest, and the most unless the last one is still being paid for
_SPEEDUP_MEMORY = 0.9
_UNEVENNESS = 0.3  # the share of a large batch's gains that is lost in waiting for its unluckiest sequence
_LEAST_GAIN_SECONDS = 1.5e-4  # in a step, and again for each sequence: about what deciding takes
_LOW_GAIN_STEPS = 8  # decisions in a row that gain less, after which only one step in so many gets a decision:
_DECISION_PERIOD = 6
_HORIZON = 256  # tokens: with more room than this, the limit says little about where an output will end
_LAG = 0.05  # the share of its remaining tokens by which a sequence may fall behind by luck


@dataclass(eq=False)
class _Candidate:
    guard: GuardedDrafter
    acceptance: AcceptanceEstimator
    draft: Draft
    accept_probs: list[float]  # that each draft token so far, and all before it, are accepted
    weight: float  # the value of a token of this sequence, relative to the average
    catch_up: float = 0.0  # seconds to charge to each token that the sequence has left

    @property
    def values(self) -> list[float]:
        return [self.weight * prob for prob in self.accept_probs]

    def next_accept_prob(self) -> float:
        return (self.accept_probs[-1] if self.accept_probs else 1.0) * self.acceptance.rate(self.draft.sequence)


@dataclass(frozen=True)
class _Prices:
    token: float
    rows: NDArray[np.float64]  # of adding 0, 1, 2, ... rows to the target's pass

    def best(self, values: list[float]) -> tuple[int, float]:
        """How many of the most valuable draft tokens to check, and the gain."""
        ranked = np.array([0.0, *sorted(values, reverse=True)[: len(self.rows) - 1]])
        gains = self.token * ranked.cumsum() - self.rows[: len(ranked)]
        count = int(gains.argmax())
        return count, float(gains[count])


def _probe_rows(num_sequences: int) -> int:
    return 1 + num_sequences // 4


def _tokens_left(sequence: TokenSequence) -> int:
    num_written = len(sequence) - sequence.num_prompt_tokens
    # An output that is far longer than expected is a loop, and will go on.
    if sequence.encoder_input and not sequence.encoder_input.length:
        return abs(sequence.encoder_input.expected_tokens - num_written)
    return max(_TYPICAL_TOKENS_LEFT, num_written)


def _extend_seconds(candidates: list[_Candidate]) -> float:
    """Of one more draft token for each, all from one drafter."""
    context = sum(candidate.draft.sequence.context for candidate in candidates)
    return candidates[0].guard.extend_seconds(len(candidates), context)


def _best_drafted(candidates: list[_Candidate]) -> _Candidate:
    """The one whose first token, already drafted, is likeliest to be accepted."""
    return max(candidates, key=lambda candidate: candidate.accept_probs[:1])


class Controller(Speculator):
    def __init__(self, drafters: Sequence[Drafter], vocab_size: int, costs: CostModel) -> None:
        super().__init__(drafters, vocab_size, _MAX_LENGTH)
        self._costs = costs
        self._running: set[GuardedDrafter] = set()  # those whose passes paid in the last decision
        self._acceptances = {guard: AcceptanceEstimator() for guard in self._guards}
        self._tokens = self._steps = 1.0  # lately, for each sequence: tokens expected, and time in undrafted steps
        self._probe_budget = 0.0  # seconds; a forced probe may overdraw it
        self._steps_since_probe = self._num_probes = self._num_skipped = 0
        self._last_count = self._num_low_gain = 0  # the batch size, and for how many decisions in a row it has not paid

    def propose(
        self, room: Mapping[TokenSequence, int], max_rows: int, workload: Workload, *, has_queue: bool
    ) -> dict[TokenSequence, list[int]]:
        if not room or not max_rows or not self._guards:
            return {}
        count, context = len(room), sum(sequence.context for sequence in room)
        plain = self._costs.seconds(Workload(count, count, context, context))
        if not 0 < plain < math.inf:  # no pass has been timed, so nothing has a price
            return {}
        self._probe_budget += _PROBE_SHARE * plain
        self._steps_since_probe += 1
        if self._skips_step(count):
            return {}
        rows = self._costs.extra_seconds(workload, min(max_rows, count * _MAX_LENGTH), context / count)
        if not np.isfinite(rows).all():  # the averages below would never forget it
            return {}
        prices = _Prices(plain / count * min(self._steps / self._tokens, 1), rows)

        candidates = self._candidates(
            room, [1.0] * count if has_queue or count == 1 else self._token_weights(room, plain)
        )
        chosen = [self._choose(each, prices, count, plain) for each in candidates]
        is_behind = any(candidate.catch_up and candidate.draft.is_open for candidate in chosen)
        if is_behind and (trial := self._trial(candidates, max_rows)) is not None:
            return trial
        is_probe, drafting = self._probe(candidates, chosen, prices)
        spent = {guard: self._extend(guard, chosen, prices) for guard in self._guards}
        self._running, drafting = {guard for guard in spent if spent[guard]}, drafting + sum(spent.values())
        chosen = [
            candidate if candidate.accept_probs else _best_drafted(each)
            for candidate, each in zip(chosen, candidates, strict=True)
        ]

        ranked = sorted(((c, i) for i, candidate in enumerate(chosen) for c in candidate.values), reverse=True)
        num_rows, _ = prices.best([prob for prob, _ in ranked])
        if is_probe:  # rows may have become cheaper too
            num_rows = min(num_rows + _probe_rows(count), len(ranked), len(rows) - 1)
        lengths = np.bincount([index for _, index in ranked[:num_rows]], minlength=count).tolist()
        for candidate in (candidate for each in candidates for candidate in each if candidate.draft.tokens):
            candidate.acceptance.expect(candidate.draft)
        self._tokens = _SPEEDUP_MEMORY * self._tokens + 1 + sum(prob for prob, _ in ranked[:num_rows]) / count
        self._steps = _SPEEDUP_MEMORY * self._steps + 1 + (drafting + rows[num_rows]) / plain
        is_low_gain = plain * (self._tokens / self._steps - 1) < _LEAST_GAIN_SECONDS * (1 + count)
        self._num_low_gain = (self._num_low_gain + 1) * is_low_gain
        return {
            candidate.draft.sequence: candidate.draft.tokens[:n]
            for candidate, n in zip(chosen, lengths, strict=True)
            if n
        }

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        for acceptance in self._acceptances.values():
            acceptance.release(sequence)

    def _skips_step(self, count: int) -> bool:
        """Deciding takes time too. While drafts gain little at this batch size, most steps go without."""
        if count != self._last_count:
            self._last_count, self._num_low_gain = count, 0
        self._num_skipped = (self._num_skipped + 1) % _DECISION_PERIOD if self._num_low_gain >= _LOW_GAIN_STEPS else 0
        return self._num_skipped > 0

    def _token_weights(self, room: Mapping[TokenSequence, int], plain: float) -> list[float]:
        """With nobody waiting, a batch takes as long as its last sequence. Hurrying another only saves its row."""
        count, context = len(room), sum(sequence.context for sequence in room) * (1 - 1 / len(room))
        saved = count * (1 - self._costs.seconds(Workload(count - 1, count - 1, context, context)) / plain)
        left = np.minimum(list(room.values()), _HORIZON)
        odds = np.exp((left - left.max()) / (2 + _LAG * left.max()))  # of being the last
        weights = saved + (1 - saved) * count * odds / odds.sum()
        return list((weights * (1 - _UNEVENNESS * max(0, 1 - 2 / count))).tolist())

    def _candidates(self, room: Mapping[TokenSequence, int], weights: list[float]) -> list[list[_Candidate]]:
        """For each sequence, one for each drafter. Free drafters have drafted already."""
        columns = []
        for guard, acceptance in self._acceptances.items():
            drafts = [Draft(sequence, 0 if guard.has_failed else min(n, _MAX_LENGTH)) for sequence, n in room.items()]
            for sequence in room:
                acceptance.update(sequence)
            while guard.is_free and (unfinished := [draft for draft in drafts if draft.is_open]):
                guard.extend(unfinished)
            columns.append(
                [
                    _Candidate(guard, acceptance, d, acceptance.accept_probs(d), w)
                    for d, w in zip(drafts, weights, strict=True)
                ]
            )
            for candidate in columns[-1] if not guard.is_free else ():
                sequence = candidate.draft.sequence
                tokens_left = max(1, min(room[sequence], _tokens_left(sequence)))
                candidate.catch_up = guard.catch_up_seconds(sequence) / tokens_left
        return [list(row) for row in zip(*columns, strict=True)]

    def _trial(self, candidates: list[list[_Candidate]], max_rows: int) -> dict[TokenSequence, list[int]] | None:
        """Before a draft model pays to read a prompt, time a step with no drafts and one with a draft token each."""
        # Steps that also read prompts say little about those that do not.
        if not self._costs.has_timed(len(candidates)):
            return {}
        if self._costs.has_timed(len(candidates) + min(len(candidates), max_rows)):
            return None
        drafts = [_best_drafted(each).draft for each in candidates[:max_rows]]
        return {draft.sequence: draft.tokens[:1] or draft.sequence.token_ids[-1:] for draft in drafts}

    def _choose(self, candidates: list[_Candidate], prices: _Prices, num_sequences: int, plain: float) -> _Candidate:
        """The best one, whether all sequences draft alike or this one gets the only spare rows."""
        counts = {1, num_sequences}
        gains = [
            max(count * self._expected_gain(candidate, prices, count) for count in counts) for candidate in candidates
        ]
        if max(gains) <= 0 and num_sequences == 1:  # not catching up means plain steps, whatever tokens cost lately
            undrafted = replace(prices, token=plain)
            gains = [
                self._expected_gain(candidate, undrafted, 1) if candidate.catch_up else 0 for candidate in candidates
            ]
        if max(gains) > 0:
            return candidates[gains.index(max(gains))]
        candidate = _best_drafted(candidates)
        return replace(candidate, draft=Draft(candidate.draft.sequence, 0)) if candidate.draft.is_open else candidate

    def _expected_gain(self, candidate: _Candidate, prices: _Prices, num_drafting: int) -> float:
        """A sequence's gain from a candidate, if so many sequences drafted as much."""
        accept_probs = candidate.accept_probs
        context = num_drafting * candidate.draft.sequence.context
        token_seconds = candidate.guard.extend_seconds(num_drafting, context) / num_drafting
        if candidate.guard in self._running and num_drafting > 1:  # `_extend` weighs the pass itself, for all together
            token_seconds -= candidate.guard.extend_seconds(1, context / num_drafting) / num_drafting
        if candidate.draft.is_open:
            rate = candidate.next_accept_prob()
            accept_probs = [rate**depth for depth in range(1, candidate.draft.limit + 1)]
        best, earned = 0.0, -candidate.catch_up
        for depth, prob in enumerate(accept_probs, 1):
            if (gain := (prices.token * candidate.weight - candidate.catch_up) * prob - token_seconds) <= 0:
                break
            earned += gain
            best = max(best, earned - prices.rows[min(depth * num_drafting, len(prices.rows) - 1)] / num_drafting)
        return best

    def _extend(self, guard: GuardedDrafter, chosen: list[_Candidate], prices: _Prices) -> float:
        """Run a drafter for as long as one more token pays, for those sequences where it does. Returns the cost."""
        active, spent = [candidate for candidate in chosen if candidate.guard is guard and candidate.draft.is_open], 0.0
        while active:
            known = [value for candidate in chosen for value in candidate.values]
            next_values = {candidate: candidate.weight * candidate.next_accept_prob() for candidate in active}
            num_rows, gain = prices.best([*known, *next_values.values()])
            cut = sorted([*known, *next_values.values()], reverse=True)[num_rows - 1] if num_rows else math.inf
            active.sort(key=lambda candidate: candidate.catch_up - prices.token * next_values[candidate])
            del active[max(0, num_rows - sum(value >= cut for value in known)) :]
            if not active or gain - prices.best(known)[1] <= (seconds := _extend_seconds(active)):
                break
            spent += seconds
            active = self._draft_one(active)
        return spent

    def _draft_one(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """One more draft token for each, all from one drafter. Returns those that can go on."""
        candidates[0].guard.extend([candidate.draft for candidate in candidates])
        for candidate in candidates:
            candidate.accept_probs = candidate.acceptance.accept_probs(candidate.draft)
        return [candidate for candidate in candidates if candidate.draft.is_open]

    def _probe(
        self, candidates: list[list[_Candidate]], chosen: list[_Candidate], prices: _Prices
    ) -> tuple[bool, float]:
        """Now and then, use a drafter whatever the estimates say, so that one that was given up can come back."""
        if self._steps_since_probe < _STEPS_BETWEEN_PROBES[0]:
            return False, 0.0
        column = self._num_probes % len(self._guards)
        backlogs = [self._guards[column].catch_up_seconds(each[column].draft.sequence) for each in candidates]
        index = backlogs.index(min(backlogs))
        drafting = _extend_seconds([candidates[index][column]])
        cost = backlogs[index] + drafting + prices.rows[: _probe_rows(len(candidates)) + 1][-1]
        is_overdue = self._steps_since_probe >= _STEPS_BETWEEN_PROBES[1] and self._probe_budget > 0
        if cost > self._probe_budget and not is_overdue:
            return False, 0.0
        self._probe_budget = min(self._probe_budget - cost, 0)
        self._steps_since_probe, self._num_probes = 0, self._num_probes + 1
        if (candidate := candidates[index][column]).draft.is_open:
            chosen[index] = candidate
            self._draft_one([candidate])
        return True, drafting
