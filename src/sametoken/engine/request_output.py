"""What the engine returns. Front ends see these, and never a request in progress."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from ..backends.sampling import SampledToken
from ..outputs import FinishReason, Stats
from .request import EngineRequest

ErrorKind: TypeAlias = Literal["request", "cache overflow", "aborted"]
"""Only an error of the first kind follows from the request alone, and would recur on any machine."""
ENGINE_FAILED = "the engine failed"
"""The start of the error message when a fault in the engine aborts a request."""


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """What a request has produced since its last output. One that is not streamed has a single output, at its end."""

    request: EngineRequest
    first_index: int = 0  # how many tokens came in earlier outputs
    tokens: tuple[SampledToken, ...] = ()
    text: str = ""
    prompt_scores: tuple[SampledToken, ...] = ()  # all are in the first output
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
        """The output of a request that the core cannot report on."""
        stats = Stats(cached_tokens=0, drafted=0, accepted=0, preemptions=0, first_token_seconds=0, total_seconds=0)
        return cls(request=request, finish_reason="error", error=error, error_kind="aborted", stats=stats)

    @property
    def is_engine_fault(self) -> bool:
        return self.error_kind == "aborted" and (self.error or "").startswith(ENGINE_FAILED)

    @property
    def token_ids(self) -> list[int]:
        return [token.token_id for token in self.tokens]

    @property
    def num_values(self) -> int:
        """The number of tokens and top log-probabilities, as a measure of the memory that a reply takes."""
        num_tops, scoring = self.request.params.top_logprobs, self.request.scoring
        num_prompt_tops = scoring.num_top_logprobs if scoring else num_tops
        return len(self.tokens) * (1 + num_tops) + len(self.prompt_scores) * (1 + num_prompt_tops)

    @property
    def num_generated(self) -> int:
        """The number of tokens in this output and the request's earlier ones."""
        return self.first_index + len(self.tokens)
