"""A sequence's own say in its next token, for whatever its parameters cannot express."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Rules(Protocol):
    """The engine calls `adjust`, then `commit`, once for each token of the output, in order, and never for a draft."""

    error: str | None = None
    """Why they left no token to choose, if they did."""

    def adjust(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The scores to choose from, before the request's bias and penalties. The logits are a copy."""

    def commit(self, token_id: int) -> bool:
        """Returns whether the output ends with this token."""
