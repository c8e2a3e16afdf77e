"""Chooses, for each sequence in each step, a drafter and a number of guesses, down to none.

Everything is priced in seconds. A token is worth the time that the engine has lately needed for one. A guess earns
that times its chance of being accepted, and costs a row of the target's pass and its share of the drafter's. Output
cannot depend on any of this, so the controller is free to use clocks and history.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ..runtime.costs import Costs, Load
from ..runtime.sequence import TokenSequence
from .acceptance import Acceptance
from .drafter import Draft, Drafter
from .guard import Guarded
from .speculator import Speculator

_MAX_LENGTH = 15
_TYPICAL_TOKENS_LEFT = 96  # an output is expected to go on for this long, or as long again as it has
_PROBE_SHARE = 0.01  # of the time, spent on trying what looks like a loss
_STEPS_BETWEEN_PROBES = (16, 384)  # the fewest, and the most unless the last one is still being paid for
_SPEEDUP_MEMORY = 0.9
_UNEVENNESS = 0.3  # the share of a large batch's gains that is lost in waiting for its unluckiest sequence
_LEAST_GAIN_SECONDS = 6e-4  # in a step, and again for each sequence: about three times what deciding takes
_LEAN_STEPS = 8  # decisions in a row that gain less, after which only one step in so many gets a decision:
_REST_PERIOD = 6
_HORIZON = 256  # tokens: with more room than this, the limit says little about where an output will end
_LAG = 0.05  # the share of its remaining tokens by which a sequence may fall behind by chance


@dataclass(eq=False)
class _Option:
    guard: Guarded
    acceptance: Acceptance
    draft: Draft
    chances: list[float]  # that each guess so far, and all before it, are right
    worth: float  # of a token of this sequence, against the average
    catch_up: float = 0.0  # seconds to charge to this step

    @property
    def values(self) -> list[float]:
        return [self.worth * chance for chance in self.chances]

    def next_chance(self) -> float:
        return (self.chances[-1] if self.chances else 1.0) * self.acceptance.rate(self.draft.sequence)


@dataclass(frozen=True)
class _Prices:
    token: float
    rows: NDArray[np.float64]  # of adding 0, 1, 2, ... rows to the target's pass

    def best(self, values: list[float]) -> tuple[int, float]:
        """How many of the most valuable guesses to check, and the gain."""
        ranked = np.array([0.0, *sorted(values, reverse=True)[: len(self.rows) - 1]])
        gains = self.token * ranked.cumsum() - self.rows[: len(ranked)]
        count = int(gains.argmax())
        return count, float(gains[count])


def _probe_rows(num_sequences: int) -> int:
    return 1 + num_sequences // 4


def _tokens_left(sequence: TokenSequence) -> int:
    num_written = len(sequence) - sequence.num_prompt_tokens
    if sequence.source:  # an output that overruns its sound by much is a loop, and will go on
        return abs(sequence.source.expected_tokens - num_written)
    return max(_TYPICAL_TOKENS_LEFT, num_written)


def _readiest(options: list[_Option]) -> _Option:
    """The one with the best guesses made already."""
    return max(options, key=lambda option: option.chances[:1])


class Controller(Speculator):
    def __init__(self, drafters: Sequence[Drafter], vocab_size: int, costs: Costs) -> None:
        super().__init__(drafters, vocab_size, _MAX_LENGTH)
        self._costs = costs
        self._acceptances = {guard: Acceptance() for guard in self._guards}
        self._tokens = self._steps = 1.0  # lately, for each sequence: tokens expected, and time in undrafted steps
        self._probe_budget = 0.0  # seconds; a forced probe may overdraw it
        self._steps_since_probe = self._num_probes = self._num_rested = 0
        self._last_count = self._num_lean = 0  # the batch size, and for how many decisions in a row it has not paid

    def propose(
        self, room: Mapping[TokenSequence, int], max_rows: int, load: Load, *, has_queue: bool
    ) -> dict[TokenSequence, list[int]]:
        if not room or not max_rows or not self._guards:
            return {}
        count, context = len(room), sum(sequence.context for sequence in room)
        plain = self._costs.seconds(Load(count, count, context, context))
        self._probe_budget += _PROBE_SHARE * plain
        self._steps_since_probe += 1
        if self._rests(count):
            return {}
        rows = self._costs.extra_seconds(load, min(max_rows, count * _MAX_LENGTH), context / count)
        prices = _Prices(plain / count * min(self._steps / self._tokens, 1), rows)

        options = self._options(room, [1.0] * count if has_queue or count == 1 else self._worths(room, plain))
        chosen = [self._choose(each, prices, count, plain) for each in options]
        is_behind = any(option.catch_up and option.draft.is_open for option in chosen)
        if is_behind and (trial := self._trial(options, max_rows)) is not None:
            return trial
        is_probe, drafting = self._probe(options, chosen, prices)
        for guard in self._guards:
            drafting += self._extend(guard, chosen, prices)
        chosen = [option if option.chances else _readiest(each) for option, each in zip(chosen, options, strict=True)]

        ranked = sorted(((c, i) for i, option in enumerate(chosen) for c in option.values), reverse=True)
        num_rows, _ = prices.best([chance for chance, _ in ranked])
        if is_probe:  # rows may have become cheaper too
            num_rows = min(num_rows + _probe_rows(count), len(ranked), len(rows) - 1)
        lengths = np.bincount([index for _, index in ranked[:num_rows]], minlength=count).tolist()
        for option in (option for each in options for option in each if option.draft.tokens):
            option.acceptance.expect(option.draft)
        self._tokens = _SPEEDUP_MEMORY * self._tokens + 1 + sum(chance for chance, _ in ranked[:num_rows]) / count
        self._steps = _SPEEDUP_MEMORY * self._steps + 1 + (drafting + rows[num_rows]) / plain
        is_lean = plain * (self._tokens / self._steps - 1) < _LEAST_GAIN_SECONDS * (1 + count)
        self._num_lean = (self._num_lean + 1) * is_lean
        return {option.draft.sequence: option.draft.tokens[:n] for option, n in zip(chosen, lengths, strict=True) if n}

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        for acceptance in self._acceptances.values():
            acceptance.release(sequence)

    def _rests(self, count: int) -> bool:
        """Deciding takes time too. While drafts gain little at this batch size, most steps go without."""
        if count != self._last_count:
            self._last_count, self._num_lean = count, 0
        self._num_rested = (self._num_rested + 1) % _REST_PERIOD if self._num_lean >= _LEAN_STEPS else 0
        return self._num_rested > 0

    def _worths(self, room: Mapping[TokenSequence, int], plain: float) -> list[float]:
        """With nobody waiting, a batch takes as long as its last sequence. Hurrying another only saves its row."""
        count, context = len(room), sum(sequence.context for sequence in room) * (1 - 1 / len(room))
        saved = count * (1 - self._costs.seconds(Load(count - 1, count - 1, context, context)) / plain)
        left = np.minimum(list(room.values()), _HORIZON)
        odds = np.exp((left - left.max()) / (2 + _LAG * left.max()))  # of being the last
        worths = saved + (1 - saved) * count * odds / odds.sum()
        return list((worths * (1 - _UNEVENNESS * (1 - 2 / count))).tolist())

    def _options(self, room: Mapping[TokenSequence, int], worths: list[float]) -> list[list[_Option]]:
        """For each sequence, one for each drafter. Free drafters have made their guesses already."""
        columns = []
        for guard, acceptance in self._acceptances.items():
            drafts = [Draft(sequence, 0 if guard.has_failed else min(n, _MAX_LENGTH)) for sequence, n in room.items()]
            for sequence in room:
                acceptance.settle(sequence)
            while guard.drafter.is_free and (unfinished := [draft for draft in drafts if draft.is_open]):
                guard.extend(unfinished)
            columns.append(
                [_Option(guard, acceptance, d, acceptance.chances(d), w) for d, w in zip(drafts, worths, strict=True)]
            )
            for option in columns[-1] if not guard.drafter.is_free else ():
                sequence = option.draft.sequence
                tokens_left = min(room[sequence], _tokens_left(sequence))
                steps_left = max(1, tokens_left * (1 - acceptance.rate(sequence)))
                option.catch_up = guard.drafter.catch_up_seconds(sequence) / steps_left
        return [list(row) for row in zip(*columns, strict=True)]

    def _trial(self, options: list[list[_Option]], max_rows: int) -> dict[TokenSequence, list[int]] | None:
        """Catching up cannot be taken back. So before it, time a step with no guesses and one with a guess each."""
        if not self._costs.has_timed(len(options)):  # steps that also read prompts say little about those that do not
            return {}
        if self._costs.has_timed(len(options) + min(len(options), max_rows)):
            return None
        drafts = [_readiest(each).draft for each in options[:max_rows]]
        return {draft.sequence: draft.tokens[:1] or draft.sequence.token_ids[-1:] for draft in drafts}

    def _choose(self, options: list[_Option], prices: _Prices, num_sequences: int, plain: float) -> _Option:
        """The most promising, be it that all sequences draft alike or that this one gets the only spare rows."""
        counts = {1, num_sequences}
        promises = [max(count * self._promise(option, prices, count) for count in counts) for option in options]
        if max(promises) <= 0 and num_sequences == 1:  # not catching up means plain steps, whatever tokens cost lately
            undrafted = replace(prices, token=plain)
            promises = [self._promise(option, undrafted, 1) if option.catch_up else 0 for option in options]
        if max(promises) > 0:
            return options[promises.index(max(promises))]
        option = _readiest(options)
        return replace(option, draft=Draft(option.draft.sequence, 0)) if option.draft.is_open else option

    def _promise(self, option: _Option, prices: _Prices, num_drafting: int) -> float:
        """A sequence's gain from an option, if so many sequences drafted as much."""
        chances, guess_seconds = option.chances, option.guard.drafter.extend_seconds(num_drafting) / num_drafting
        if option.draft.is_open:
            rate = option.next_chance()
            chances = [rate**depth for depth in range(1, option.draft.limit + 1)]
        best, earned = 0.0, -option.catch_up
        for depth, chance in enumerate(chances, 1):
            if (gain := prices.token * option.worth * chance - guess_seconds) <= 0:
                break
            earned += gain
            best = max(best, earned - prices.rows[min(depth * num_drafting, len(prices.rows) - 1)] / num_drafting)
        return best

    def _extend(self, guard: Guarded, chosen: list[_Option], prices: _Prices) -> float:
        """Run a drafter for as long as one more guess pays, for those sequences where it does. Returns the cost."""
        active, spent = [option for option in chosen if option.guard is guard and option.draft.is_open], 0.0
        while active:
            known = [value for option in chosen for value in option.values]
            hopes = {option: option.worth * option.next_chance() for option in active}
            num_rows, gain = prices.best([*known, *hopes.values()])
            cut = sorted([*known, *hopes.values()], reverse=True)[num_rows - 1] if num_rows else math.inf
            active.sort(key=lambda option: option.catch_up - prices.token * hopes[option])
            del active[max(0, num_rows - sum(value >= cut for value in known)) :]
            if not active or gain - prices.best(known)[1] <= (seconds := guard.drafter.extend_seconds(len(active))):
                break
            spent += seconds
            active = self._guess(active)
        return spent

    def _guess(self, options: list[_Option]) -> list[_Option]:
        """One more guess for each, all from one drafter. Returns those that can go on."""
        options[0].guard.extend([option.draft for option in options])
        for option in options:
            option.chances = option.acceptance.chances(option.draft)
        return [option for option in options if option.draft.is_open]

    def _probe(self, options: list[list[_Option]], chosen: list[_Option], prices: _Prices) -> tuple[bool, float]:
        """Now and then, use a drafter whatever the estimates say, so that one that was given up can come back."""
        if self._steps_since_probe < _STEPS_BETWEEN_PROBES[0]:
            return False, 0.0
        column = self._num_probes % len(self._guards)
        drafter = self._guards[column].drafter
        backlogs = [drafter.catch_up_seconds(each[column].draft.sequence) for each in options]
        index = backlogs.index(min(backlogs))
        drafting = drafter.extend_seconds(1)
        cost = backlogs[index] + drafting + prices.rows[: _probe_rows(len(options)) + 1][-1]
        is_overdue = self._steps_since_probe >= _STEPS_BETWEEN_PROBES[1] and self._probe_budget > 0
        if cost > self._probe_budget and not is_overdue:
            return False, 0.0
        self._probe_budget = min(self._probe_budget - cost, 0)
        self._steps_since_probe, self._num_probes = 0, self._num_probes + 1
        if (option := options[index][column]).draft.is_open:
            chosen[index] = option
            self._guess([option])
        return True, drafting
