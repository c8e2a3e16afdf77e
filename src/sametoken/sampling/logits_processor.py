"""A request's own say in its next token, for whatever `SamplingParams` cannot express."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SamplingMetadata


class LogitsRow(NamedTuple):
    vocab_size: int
    read: Callable[[], NDArray[np.float32]]  # a copy. On a GPU it costs a wait and a transfer


class LogitsProcessor(Protocol):
    """The engine calls `process`, then `commit`, once for each token of the output, in order, and never for a draft."""

    error: str | None = None
    """Why it left no token to sample, if it did."""

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        """The metadata with its `adjusted`, `allowed` or `tail` set."""

    def commit(self, token_id: int) -> bool:
        """Returns whether the output ends with this token."""


class AllowedTokens(LogitsProcessor):
    def __init__(self, token_ids: Iterable[int]) -> None:
        self._token_ids = list(token_ids)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        allowed = np.zeros(logits.vocab_size, bool)
        allowed[self._token_ids] = True
        return metadata._replace(allowed=allowed)

    def commit(self, token_id: int) -> bool:
        return False
