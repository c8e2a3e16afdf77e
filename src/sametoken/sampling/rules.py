"""A sequence's own say in its next token, for whatever its parameters cannot express."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.choice import Choice


class LogitRow(NamedTuple):
    width: int
    read: Callable[[], NDArray[np.float32]]  # a copy. On a GPU it costs a wait and a transfer


class Rules(Protocol):
    """The engine calls `restrict`, then `commit`, once for each token of the output, in order, never for a draft."""

    error: str | None = None
    """Why they left no token to choose, if they did."""

    def restrict(self, choice: Choice, row: LogitRow) -> Choice:
        """The choice with its `adjusted`, `allowed` or `tail` set."""

    def commit(self, token_id: int) -> bool:
        """Returns whether the output ends with this token."""
