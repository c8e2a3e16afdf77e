"""What goes into the engine and what comes out. Front ends see these, and never a request in progress."""

import hashlib
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend
from ..backends.sampling import SampledToken
from ..inputs import ResolvedParams
from ..outputs import FinishReason, Stats
from ..sampling.beam_search import BeamRules
from ..sampling.logits_processor import LogitsProcessor
from ..sampling.sampler import SequenceSampler
from ..text.detokenizer import OutputText, StopStrings
from ..text.reply_format import ReplyFormat

ErrorKind: TypeAlias = Literal["request", "cache overflow", "aborted"]
"""Only an error of the first kind follows from the request alone, and would recur on any machine."""
ENGINE_FAILED = "the engine failed"
"""It starts the error of a request that a fault in the engine has aborted."""


class FeatureExtractor(Hashable, Protocol):
    def compile(self, backend: Backend) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
        """A function from raw values to an encoder's input, on the backend's kernels."""


class AlignmentHeads(NamedTuple):
    places: tuple[tuple[int, int], ...]  # each one's layer and head
    head_dim: int


class EncoderInput:
    """What a sequence attends to besides its own tokens. Requests that are given the same object share its pages."""

    length = 0  # of a text. Other inputs have their encoder's fixed length
    alignment_heads: AlignmentHeads | None = None
    """If they are set, it gets their `keys` when it is encoded, and the outputs of its requests get their queries."""
    keys: Sequence[NDArray[Any]] = ()

    def __init__(
        self, values: NDArray[Any], expected_tokens: int, feature_extractor: FeatureExtractor | None = None
    ) -> None:
        self.key = hashlib.sha256(f"{values.shape}".encode() + values.tobytes()).digest()
        self.expected_tokens = expected_tokens  # an estimate of the output's length, or 0, for the draft controller
        self.may_recur = True
        """While it is set, its pages outlast its requests, unless others need the room."""
        # The rest belongs to the engine once a request has been submitted.
        self.values, self.feature_extractor = values, feature_extractor
        self.encoder_output: NDArray[Any] | None = None  # the target's, kept only if a draft model shares it

    def close(self) -> None:
        """No further request will use it. Any thread may say so."""
        self.may_recur = False


class SourceText(EncoderInput):
    """The prompt of an encoder-decoder. Equal ones share their pages."""

    def __init__(self, token_ids: list[int]) -> None:
        super().__init__(np.array(token_ids, "<i4"), 0)
        self.token_ids, self.length = token_ids, len(token_ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SourceText) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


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
    arrival_time: float = field(default_factory=time.perf_counter)

    @property
    def prompt_token_ids(self) -> list[int]:
        """What its caller gave. An encoder-decoder's `token_ids` only start the output."""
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
        return OutputText(self.decode, () if self.starts_text else self.token_ids, self.stops) if self.decode else None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """What a request has produced since its last output. One that is not streamed has a single output, at its end."""

    request: EngineRequest
    first_index: int  # how many tokens came in earlier outputs
    tokens: tuple[SampledToken, ...]
    text: str
    prompt_scores: tuple[SampledToken, ...]  # all are in the first output
    # These are set in the last output.
    finish_reason: FinishReason | None = None
    stop_string: str | None = None  # the one that cut the text
    error: str | None = None
    error_kind: ErrorKind | None = None
    stats: Stats | None = None
    queries: tuple[NDArray[Any], ...] = ()  # the alignment heads', for each score or token. Beams have none
    beam_score: float | None = None
    beam_parents: tuple[int, ...] = ()  # for each token, the rank of the beam that it continued

    @classmethod
    def failure(cls, request: EngineRequest, error: str) -> "RequestOutput":
        """Of a request that never started."""
        stats = Stats(cached_tokens=0, drafted=0, accepted=0, preemptions=0, first_token_seconds=0, total_seconds=0)
        nothing: dict[str, Any] = {"first_index": 0, "tokens": (), "text": "", "prompt_scores": ()}
        return cls(request=request, finish_reason="error", error=error, error_kind="aborted", stats=stats, **nothing)

    @property
    def is_engine_fault(self) -> bool:
        return self.error_kind == "aborted" and (self.error or "").startswith(ENGINE_FAILED)

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]

    @property
    def num_values(self) -> int:
        """Its tokens and their top log-probabilities: a measure of the memory that it and its reply take."""
        num_tops, scoring = self.request.params.top_logprobs, self.request.scoring
        num_prompt_tops = scoring.num_top_logprobs if scoring else num_tops
        return len(self.tokens) * (1 + num_tops) + len(self.prompt_scores) * (1 + num_prompt_tops)

    @property
    def num_generated(self) -> int:
        """In all its request's outputs so far."""
        return self.first_index + len(self.tokens)
