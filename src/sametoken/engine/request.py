"""What a front end submits to the engine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.sampling import SamplingSettings
from ..inputs import ResolvedParams
from ..sampling.beam_search import BeamRules
from ..sampling.logits_processor import LogitsProcessor
from ..sampling.sampler import SequenceSampler
from ..text.detokenizer import OutputText, StopStrings
from ..text.reply_format import ReplyFormat
from .encoder_input import EncoderInput, SourceText


@dataclass(frozen=True, eq=False)
class Beams:
    """Requests that are submitted together with the same object share one beam search."""

    rules: BeamRules | None = None  # by default, those of the request's parameters and logits processor
    num_forced: int = 0  # tokens at the end of the prompt that count as output in the length penalty


class Scoring(NamedTuple):
    """What is reported of a prompt's tokens."""

    num_top_logprobs: int
    temperature: float = 0.0  # above 0, the log-probabilities are those that sampling at it reports as processed
    has_ranks: bool = False

    @property
    def settings(self) -> SamplingSettings:
        return SamplingSettings(
            temperature=self.temperature,
            num_top_logprobs=self.num_top_logprobs,
            processed_logprobs=self.temperature > 0,
            is_ranked=self.has_ranks,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class EngineRequest:
    """One sequence to generate or score, within every limit of the model and the cache.

    Only an `InputProcessor` makes one. It is submitted once, and the engine then owns its logits processor.
    """

    token_ids: list[int]
    positions: list[int] | None
    params: ResolvedParams
    max_new_tokens: int
    seed: int = 0
    sample_index: int = 0  # which of a prompt's `n` samples it is
    stop_token_ids: frozenset[int] = frozenset()
    special_stops: Mapping[int, str] = field(default_factory=dict)  # the stop strings that are among those, by id
    num_scored: int = 0  # how many of the prompt's last tokens get a log-probability
    scoring: Scoring | None = None  # by default, the model's own numbers with the parameters' `top_logprobs`
    encoder_input: EncoderInput | None = None
    logits_processor: LogitsProcessor | None = None
    beams: Beams | None = None
    forced_last_token: int | None = None  # ends an output that reaches `max_new_tokens`
    decode: Callable[[Sequence[int]], str] | None = None  # without it, there is no text and no stop string
    stops: StopStrings = field(default_factory=StopStrings)
    starts_text: bool = False  # whether the output is a text of its own, and not the rest of the prompt's
    reply_prefix: str = ""  # the part of the reply that is in the prompt
    reply_format: ReplyFormat | None = None  # a chat's, by which its text is parsed
    decode_with_tags: Callable[[Sequence[int]], str] | None = None  # for that, if `decode` leaves tags out
    check_reply: Callable[[str], str | None] | None = None  # says why one that stopped is an error all the same
    overflow_error: str | None = None  # set if `max_new_tokens` is only as many as the cache can hold
    cache_salt: bytes = b""  # only requests with the same one share what the caches hold
    shares_prefix: bool = False  # with the requests that have its salt, even if the prefix cache is off
    arrival_time: float = field(default_factory=time.perf_counter)

    @property
    def prompt_token_ids(self) -> list[int]:
        """The ids that the caller gave. An encoder-decoder's `token_ids` only start the output."""
        return self.encoder_input.token_ids if isinstance(self.encoder_input, SourceText) else self.token_ids

    def is_forced(self, output_index: int) -> bool:
        return self.forced_last_token is not None and output_index == self.max_new_tokens - 1

    def new_sampler(self) -> SequenceSampler:
        key = self.encoder_input.key if self.encoder_input else b""
        forced = {} if self.forced_last_token is None else {self.max_new_tokens - 1: self.forced_last_token}
        return SequenceSampler(
            self.params,
            self.token_ids,
            self.seed,
            self.sample_index,
            self.stop_token_ids,
            key,
            forced,
            self.prompt_token_ids,
        )

    def new_text(self) -> OutputText | None:
        if not self.decode:
            return None
        before = () if self.starts_text else self.token_ids
        return OutputText(self.decode, before, self.stops, includes_stop=self.params.include_stop_str_in_output)

    def is_in_text(self, token_id: int) -> bool:
        """Whether the token is decoded. A stop token is only if the caller asked for it."""
        return token_id not in self.stop_token_ids or self.params.include_stop_str_in_output
