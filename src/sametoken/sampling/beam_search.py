"""Beam search as transformers defines it, apart from any model or cache.

Scores are summed in float32. Of equal continuations, that of the better beam wins, and then the lowest token id. Of
equal finished hypotheses, the earlier wins.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SampledToken
from ..inputs import ResolvedParams
from ..utils.exact import power

Rows: TypeAlias = NDArray[np.float32]
"""[beam, token]."""

_BLOCK = 256
_MAX_CANDIDATES_EACH = 8  # for each beam, however many stop tokens there are


@dataclass(eq=False)
class Hypothesis:
    tokens: tuple[SampledToken, ...] = ()
    parents: tuple[int, ...] = ()  # for each token, the rank of the beam that it continued
    score: float = 0.0  # the sum. Once it has finished, that over its length to the power of the penalty
    is_stopped: bool = False  # by the rules, and not by its length
    rule_state: Any = None  # the rules' own, which a continuation inherits

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]


class BeamRules(Protocol):
    """What one search's beams may say. It is called once for each step, in order."""

    def scores(self, beams: Sequence[Hypothesis], logprobs: Rows, logits: Sequence[NDArray[np.float32]]) -> Rows:
        """What each token adds to each beam's score, with minus infinity to forbid it. It may change `logprobs`."""

    def ends(self, candidates: Sequence[Hypothesis]) -> list[bool]:
        """Whether each stops with its last token."""


class BeamSearch:
    def __init__(
        self, params: ResolvedParams, rules: BeamRules, max_tokens: int, stop_token_ids: Set[int], num_forced: int = 0
    ) -> None:
        """`num_forced` tokens of the prompt count towards a hypothesis's length."""
        self.running, self.finished = [Hypothesis()], list[Hypothesis]()  # the best first
        self._params, self._rules, self._max_tokens, self._num_forced = params, rules, max_tokens, num_forced
        self._stop_token_ids = stop_token_ids
        self._num_candidates = max(2, 1 + len(stop_token_ids)) * params.num_beams  # so that enough of them go on

    def step(self, logits: Sequence[NDArray[np.float32]], likeliest: Sequence[SampledToken]) -> None:
        """From each running beam's logits and greedy token. None is running afterwards if the search is over."""
        num_beams, length = self._params.num_beams, len(self.running[0].tokens) + 1
        candidates = self._candidates(logits, likeliest)
        self.running = []
        for rank, (each, is_stopped) in enumerate(zip(candidates, self._rules.ends(candidates), strict=True)):
            if not is_stopped and length < self._max_tokens:
                self.running.append(each)
            elif rank < num_beams:
                each.score, each.is_stopped = self._normalised(each.score, length), is_stopped
                self.finished.append(each)
        self.finished.sort(key=lambda each: -each.score)
        del self.running[num_beams:], self.finished[num_beams:]
        if self.running and len(self.finished) == num_beams and not self._may_improve(length):
            self.running = []

    def _candidates(self, logits: Sequence[NDArray[np.float32]], likeliest: Sequence[SampledToken]) -> list[Hypothesis]:
        def logprob(beam: int, values: Any) -> Any:
            """In the sampling kernel's own steps, and so with its bits."""
            return values - logits[beam][likeliest[beam].token_id] + np.float32(likeliest[beam].logprob)

        with np.errstate(all="ignore"):
            scores = self._rules.scores(self.running, np.stack([logprob(*each) for each in enumerate(logits)]), logits)
            totals = scores + np.array([[each.score] for each in self.running], np.float32)
        candidates, num_beams = list[Hypothesis](), self._params.num_beams
        for index in _highest(totals.ravel(), self._num_candidates):
            number, token_id = divmod(index, totals.shape[1])
            if len(candidates) == _MAX_CANDIDATES_EACH * num_beams:
                break
            if len(candidates) >= num_beams and token_id in self._stop_token_ids:  # it can neither finish nor go on
                continue
            beam, top = self.running[number], likeliest[number].top_logprobs
            tokens = (*beam.tokens, SampledToken(token_id, float(logprob(number, logits[number][token_id])), top))
            score = float(totals[number, token_id])
            candidates.append(Hypothesis(tokens, (*beam.parents, number), score, rule_state=beam.rule_state))
        return candidates

    def _may_improve(self, length: int) -> bool:
        params = self._params
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = self._max_tokens
        best = self._normalised(self.running[0].score, length)
        return params.early_stopping is not True and best > self.finished[-1].score

    def _normalised(self, score: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(np.float32(score) / np.float32(power(length + self._num_forced, self._params.length_penalty)))


def _highest(values: NDArray[np.float32], count: int) -> list[int]:
    """The indices of the highest that are above minus infinity. The maxima of blocks rule out most of the others."""
    maxima = np.fmax.reduceat(values, np.arange(0, len(values), _BLOCK))
    maxima = np.sort(maxima[maxima > -np.inf])
    indices = np.flatnonzero(values >= maxima[-count] if len(maxima) >= count else values > -np.inf)
    highest: list[int] = indices[np.argsort(-values[indices], kind="stable")[:count]].tolist()
    return highest
