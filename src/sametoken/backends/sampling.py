"""How a backend is asked to sample a token, and its answer."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.constants import BAD_LOGITS
from ..kernels.constants import NO_TOKEN_LEFT as NO_TOKEN_LEFT
from ..utils.exact import exact_exp

ERRORS = {
    BAD_LOGITS: "the model's logits are NaN or infinite",
    NO_TOKEN_LEFT: "no token can be chosen: the bias, penalties and masks leave no finite score",
}
_MINUS_INFINITY_BITS = np.float32(-np.inf).view(np.uint32)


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
    is_ranked: bool = False  # whether a scored token gets its rank among the logits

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
    rank: int = 0  # of a scored token, from 1, if it was asked for


class PendingToken(int):
    """Stands for a draft token that a GPU has yet to sample. As a number it is 0.

    It may end a span's tokens or a history, after all known tokens. The GPU then puts the real token in its place.
    """

    limit: int  # an error, or a token that is not below this, counts as token 0

    def result(self) -> SampledToken:
        """Waits for it."""
        raise NotImplementedError

    def token_id(self) -> int:
        token_id = self.result().token_id
        return token_id if 0 <= token_id < self.limit else 0


def num_known(token_ids: Sequence[int]) -> int:
    """How many come before the pending ones."""
    count = len(token_ids)
    while count and isinstance(token_ids[count - 1], PendingToken):
        count -= 1
    return count


def known(token_id: int) -> int:
    """Waits for it, if it is pending."""
    return token_id.token_id() if isinstance(token_id, PendingToken) else token_id


def penalty_counts(metadata: SamplingMetadata) -> dict[int, int]:
    """Each token that the penalties apply to, with how often it occurs in the output: 0 if only in the prompt."""
    history = metadata.history if metadata.settings.has_penalties else ()
    return dict.fromkeys(history, 0) | Counter(history[max(0, len(history) - metadata.output_index) :])


def restricted(metadata: SamplingMetadata, logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """The scores that a logits processor leaves, by steps that are exact on every CPU."""
    scores = np.array(logits if metadata.adjusted is None else metadata.adjusted, np.float32)
    if metadata.allowed is not None:  # `np.where` branches on each token, which takes far longer for a scattered mask
        bits = scores.view(np.uint32)
        bits ^= _MINUS_INFINITY_BITS
        bits *= metadata.allowed
        bits ^= _MINUS_INFINITY_BITS
    if 0 < metadata.tail < len(scores) and _outweigh(scores[metadata.tail :], float(scores[: metadata.tail].max())):
        scores[: metadata.tail] = -np.inf
    return scores


def _outweigh(logits: NDArray[np.float32], rival: float) -> bool:
    """Whether these are together likelier than one other token. `np.exp` and `np.sum` differ between CPUs."""
    if not math.isfinite(rival) or not -30 < float(logits.max()) - rival <= 0:
        return float(logits.max()) > rival
    return math.fsum(exact_exp(logits.astype(np.float64) - rival).tolist()) > 1
