"""A request's own say in its next token, for whatever `SamplingParams` cannot express."""

import copy
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SamplingMetadata


class LogitsRow(NamedTuple):
    vocab_size: int
    read: Callable[[], NDArray[np.float32]]  # a copy. On a GPU it costs a wait


class LogitsProcessor(Protocol):
    """The engine calls `process`, then `commit`, once for each token of the output, in order, and never for a draft."""

    error: str | None = None
    """Why it left no token to sample, if it did."""

    @property
    def reads_logits(self) -> bool:
        """Whether it may. A GPU then sends them with those of the step's other rows."""
        return False

    def fork(self) -> "LogitsProcessor | None":
        """A copy that can follow a draft without reading logits or leaving a trace, or None.

        It lets a GPU sample a draft's rows together. Its masks are only guesses, which this one's later check.
        """
        return None

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        """The metadata with its `adjusted`, `allowed` or `tail` set."""

    def commit(self, token_id: int) -> bool:
        """Returns whether the output ends with this token."""


class AllowedTokens(LogitsProcessor):
    def __init__(self, token_ids: Iterable[int]) -> None:
        self._token_ids = list(token_ids)

    def fork(self) -> LogitsProcessor:
        return copy.copy(self)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        allowed = np.zeros(logits.vocab_size, bool)
        allowed[self._token_ids] = True
        return metadata._replace(allowed=allowed)

    def commit(self, token_id: int) -> bool:
        return False
