"""One completion in progress."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..backends.choice import Pick
from ..request import SamplingParams
from ..results import Completion, FinishReason, Score, Stats
from ..runtime.pages import PageTable
from ..runtime.sequence import TokenSequence
from ..runtime.source import Source
from ..sampling.rules import Rules
from ..sampling.sampler import Sampler
from ..text.output import OutputText


@dataclass(frozen=True, kw_only=True)
class Order:
    """A request as validated: whatever the engine does with it is within every limit."""

    token_ids: list[int]
    positions: list[int] | None
    params: SamplingParams
    max_new_tokens: int
    seed: int = 0
    choice_number: int = 0
    stop_ids: frozenset[int] = frozenset()
    num_scored: int = 0  # how many of the prompt's last tokens get a log-probability
    source: Source | None = None
    overflow: str | None = None  # the error, if `max_new_tokens` is only as many as the cache can hold


class Request:
    """Only the engine's thread touches one between submission and its end."""

    def __init__(self, order: Order, text: OutputText | None = None, rules: Rules | None = None) -> None:
        self.order = order
        self.rules = rules
        self.text = text
        source_key = order.source.key if order.source else b""
        sampler = Sampler(order.params, order.token_ids, order.seed, order.choice_number, order.stop_ids, source_key)
        self.sequence = TokenSequence(order.token_ids, order.positions, sampler, order.source)
        self.table = PageTable(self.sequence)
        self.picks: list[Pick] = []
        self.scores: list[Pick] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.was_aborted = False  # whether the error came from outside the request
        self.listener: Callable[[Request], None] = lambda request: None
        """Called on the engine's thread after each step that added to the request or ended it."""
        self.cached_tokens = self.drafted = self.accepted = self.preemptions = 0
        self._start_time = self._first_token_time = self._end_time = time.perf_counter()

    @property
    def num_to_compute(self) -> int:
        """What `table.num_computed` is chasing. The last token of a request that only scores predicts nothing."""
        return len(self.sequence) - (self.order.max_new_tokens == 0)

    @property
    def first_logit_index(self) -> int:
        """The first token whose logits are still needed."""
        return len(self.sequence) - 1 - self.num_unscored

    @property
    def num_unscored(self) -> int:
        return self.order.num_scored - len(self.scores)

    @property
    def num_tokens_left(self) -> int:
        return self.order.max_new_tokens - len(self.picks)

    def add_score(self, pick: Pick) -> None:
        if pick.error:
            self.finish("error", pick.error)
        elif not self.finish_reason:
            self.scores.append(pick)
            if not self.num_unscored and not self.order.max_new_tokens:
                self.finish("length")

    def add_token(self, pick: Pick) -> None:
        if pick.error:
            self.finish("error", (self.rules and self.rules.error) or pick.error)
            return
        if not self.picks:
            self._first_token_time = time.perf_counter()
        self.picks.append(pick)
        self.sequence.token_ids.append(pick.token_id)
        is_last = bool(self.rules and self.rules.commit(pick.token_id))
        if pick.token_id in self.order.stop_ids:
            is_last = True
        elif self.text:
            is_last |= self.text.add(pick.token_id, may_stop=len(self.picks) >= self.order.params.min_tokens)
        if is_last:
            self.finish("stop")
        elif not self.num_tokens_left:
            self.finish("error" if self.order.overflow else "length", self.order.overflow)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self.error, self._end_time = reason, error, time.perf_counter()
            if self.text:
                self.text.finish()

    def top_logprobs(self, picks: list[Pick]) -> list[dict[int, float]]:
        return [pick.top_logprobs for pick in picks] if self.order.params.top_logprobs else []

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            text=self.text.whole() if self.text else "",
            token_ids=[pick.token_id for pick in self.picks],
            logprobs=[pick.logprob for pick in self.picks],
            top_logprobs=self.top_logprobs(self.picks),
            prompt_token_ids=list(self.order.token_ids),
            finish_reason=self.finish_reason,
            error=self.error,
            seed=self.order.seed,
            stats=self.stats(),
        )

    def score(self) -> Score:
        num_context = len(self.order.token_ids) - self.order.num_scored
        scored = self.order.token_ids[num_context:]
        picks = self.scores + [Pick(-1, math.nan, {})] * self.num_unscored
        return Score(
            prompt_token_ids=self.order.token_ids[:num_context],
            token_ids=scored,
            logprobs=[pick.logprob for pick in picks],
            top_logprobs=self.top_logprobs(picks),
            is_greedy=[pick.token_id for pick in picks] == scored,
            error=self.error,
            stats=self.stats(),
        )

    def stats(self) -> Stats:
        return Stats(
            cached_tokens=self.cached_tokens,
            drafted=self.drafted,
            accepted=self.accepted,
            preemptions=self.preemptions,
            first_token_seconds=(self._first_token_time if self.picks else self._end_time) - self._start_time,
            total_seconds=self._end_time - self._start_time,
        )
