"""Chooses, for each sequence in each step, a drafter and a number of guesses, down to none.

Everything is priced in seconds. A token is worth the time that the engine has lately needed for one. A guess earns
that times its chance of being accepted, and costs a row of the target's pass and its share of the drafter's. Output
cannot depend on any of this, so the controller is free to use clocks and history.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..runtime.costs import Costs, Load
from ..runtime.sequence import TokenSequence
from .acceptance import Acceptance
from .drafter import Draft, Drafter
from .guard import Guarded
from .speculator import Speculator

_MAX_LENGTH = 15
_TYPICAL_TOKENS_LEFT = 96  # the most that catching up is trusted to be spread over
_PROBE_SHARE = 0.015  # of the time, spent on trying what looks like a loss
_STEPS_BETWEEN_PROBES = (16, 384)  # the fewest, and the most whatever a probe costs
_SPEEDUP_MEMORY = 0.9


@dataclass(eq=False)
class _Option:
    guard: Guarded
    acceptance: Acceptance
    draft: Draft
    chances: list[float]  # that each guess so far, and all before it, are right
    catch_up: float = 0.0  # seconds to charge to this step

    def next_chance(self) -> float:
        return (self.chances[-1] if self.chances else 1.0) * self.acceptance.rate(self.draft.sequence)


@dataclass(frozen=True)
class _Prices:
    token: float
    rows: NDArray[np.float64]  # of adding 0, 1, 2, ... rows to the target's pass

    def best(self, chances: list[float]) -> tuple[int, float]:
        """How many of the likeliest guesses to check, and the gain."""
        ranked = np.array([0.0, *sorted(chances, reverse=True)[: len(self.rows) - 1]])
        gains = self.token * ranked.cumsum() - self.rows[: len(ranked)]
        count = int(gains.argmax())
        return count, float(gains[count])


class Controller(Speculator):
    def __init__(self, drafters: Sequence[Drafter], vocab_size: int, costs: Costs) -> None:
        super().__init__(drafters, vocab_size, _MAX_LENGTH)
        self._costs = costs
        self._acceptances = {guard: Acceptance() for guard in self._guards}
        self._tokens = self._steps = 1.0  # lately, for each sequence: tokens expected, and time in undrafted steps
        self._seconds_since_probe = 0.0
        self._steps_since_probe = self._num_probes = 0

    def propose(self, room: Mapping[TokenSequence, int], max_rows: int, load: Load) -> dict[TokenSequence, list[int]]:
        if not room or not max_rows or not self._guards:
            return {}
        count, context = len(room), sum(map(len, room))
        plain = self._costs.seconds(Load(count, count, context, context))
        rows = self._costs.extra_seconds(load, min(max_rows, count * _MAX_LENGTH), context / count)
        prices = _Prices(plain / count * min(self._steps / self._tokens, 1), rows)

        options = self._options(room)
        chosen = [max(each, key=lambda option: self._promise(option, prices, count)) for each in options]
        is_probe, drafting = self._probe(options, chosen, prices, plain)
        for guard in self._guards:
            drafting += self._extend(guard, chosen, prices)

        ranked = sorted(((c, i) for i, option in enumerate(chosen) for c in option.chances), reverse=True)
        num_rows, _ = prices.best([chance for chance, _ in ranked])
        if is_probe:  # rows may have become cheaper too
            num_rows = min(num_rows + 1 + count // 4, len(ranked), len(rows) - 1)
        lengths = np.bincount([index for _, index in ranked[:num_rows]], minlength=count).tolist()
        for option in (option for each in options for option in each if option.draft.tokens):
            option.acceptance.expect(option.draft)
        self._tokens = _SPEEDUP_MEMORY * self._tokens + 1 + sum(chance for chance, _ in ranked[:num_rows]) / count
        self._steps = _SPEEDUP_MEMORY * self._steps + 1 + (drafting + rows[num_rows]) / plain
        return {option.draft.sequence: option.draft.tokens[:n] for option, n in zip(chosen, lengths, strict=True) if n}

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        for acceptance in self._acceptances.values():
            acceptance.release(sequence)

    def _options(self, room: Mapping[TokenSequence, int]) -> list[list[_Option]]:
        """For each sequence, one for each drafter. Free drafters have made their guesses already."""
        columns = []
        for guard, acceptance in self._acceptances.items():
            drafts = [Draft(sequence, 0 if guard.has_failed else min(n, _MAX_LENGTH)) for sequence, n in room.items()]
            for sequence in room:
                acceptance.settle(sequence)
            while guard.drafter.is_free and (unfinished := [draft for draft in drafts if draft.is_open]):
                guard.extend(unfinished)
            columns.append([_Option(guard, acceptance, draft, acceptance.chances(draft)) for draft in drafts])
            for option in columns[-1] if not guard.drafter.is_free else ():
                sequence = option.draft.sequence
                steps_left = max(1, min(room[sequence], _TYPICAL_TOKENS_LEFT) * (1 - acceptance.rate(sequence)))
                option.catch_up = guard.drafter.catch_up_seconds(sequence) / steps_left
        return [list(row) for row in zip(*columns, strict=True)]

    def _promise(self, option: _Option, prices: _Prices, num_sequences: int) -> float:
        """A sequence's gain from an option, if all the other sequences drafted as much."""
        chances, guess_seconds = option.chances, option.guard.drafter.extend_seconds(num_sequences) / num_sequences
        if option.draft.is_open:
            rate = option.next_chance()
            chances = [rate**depth for depth in range(1, option.draft.limit + 1)]
        best, earned = 0.0, -option.catch_up
        for depth, chance in enumerate(chances, 1):
            earned += prices.token * chance - guess_seconds
            best = max(best, earned - prices.rows[min(depth * num_sequences, len(prices.rows) - 1)] / num_sequences)
        return best or (1e-12 * chances[0] if chances else -1.0)  # with no gain in sight, rows may still be spare

    def _extend(self, guard: Guarded, chosen: list[_Option], prices: _Prices) -> float:
        """Run a drafter for as long as one more guess pays, for those sequences where it does. Returns the cost."""
        active, spent = [option for option in chosen if option.guard is guard and option.draft.is_open], 0.0
        while active:
            known = [chance for option in chosen for chance in option.chances]
            hopes = {option: option.next_chance() for option in active}
            for option in active:
                if not option.chances:  # the first guess's share of the whole draft's catching up
                    hopes[option] -= option.catch_up * (1 - hopes[option]) / prices.token
            num_rows, gain = prices.best([*known, *hopes.values()])
            cut = sorted([*known, *hopes.values()], reverse=True)[num_rows - 1] if num_rows else 1.0
            active = [option for option in active if hopes[option] >= cut]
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

    def _probe(
        self, options: list[list[_Option]], chosen: list[_Option], prices: _Prices, plain: float
    ) -> tuple[bool, float]:
        """Now and then, use a drafter whatever the estimates say, so that one that was given up can come back."""
        self._seconds_since_probe += plain
        self._steps_since_probe += 1
        if self._steps_since_probe < _STEPS_BETWEEN_PROBES[0]:
            return False, 0.0
        column = self._num_probes % len(self._guards)
        drafter = self._guards[column].drafter
        backlogs = [drafter.catch_up_seconds(each[column].draft.sequence) for each in options]
        index = backlogs.index(min(backlogs))
        drafting = drafter.extend_seconds(1)
        is_affordable = backlogs[index] + drafting + prices.rows[1] <= _PROBE_SHARE * self._seconds_since_probe
        if not is_affordable and self._steps_since_probe < _STEPS_BETWEEN_PROBES[1]:
            return False, 0.0
        self._seconds_since_probe, self._steps_since_probe, self._num_probes = 0.0, 0, self._num_probes + 1
        if (option := options[index][column]).draft.is_open:
            chosen[index] = option
            self._guess([option])
        return True, drafting
