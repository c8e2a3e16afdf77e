"""How a backend is asked to sample a token, and its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BAD_LOGITS, NO_TOKEN_LEFT = -1, -2  # what a kernel gives in place of a token
ERRORS = {
    BAD_LOGITS: "the model's logits are NaN or infinite",
    NO_TOKEN_LEFT: "no token can be chosen: the bias, penalties and masks leave no finite score",
}


@dataclass(frozen=True)
class SamplingSettings:
    """What a sampling kernel reads that stays the same from token to token. The steps apply in this order."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0  # 64 bits, signed
    num_top_logprobs: int = 0
    processed_logprobs: bool = False

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class SamplingMetadata(NamedTuple):
    """All that decides the token which is sampled from one row of logits."""

    row: int
    settings: SamplingSettings
    output_index: int = 0  # with the key and the token id, it decides the noise
    history: Sequence[int] = ()  # for penalties: the prompt, then `output_index` tokens of output
    bias: Mapping[int, float] | None = None  # added before the settings apply; -inf forbids a token
    scored_token: int | None = None  # report this token's log-probability in place of the sampled one's
    # A logits processor sets these, and they apply in this order before the bias. Raw log-probabilities ignore them.
    adjusted: NDArray[Any] | None = None  # scores to sample from, in place of the row
    allowed: NDArray[np.bool_] | None = None
    tail: int = 0  # if the tokens from here on are together likelier than any one before, only they may be sampled


class SampledToken(NamedTuple):
    token_id: int
    logprob: float
    top_logprobs: dict[int, float]
    error: str | None = None  # when there is one, the other fields mean nothing
