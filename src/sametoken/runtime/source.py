"""What a sequence attends to besides its own tokens: a window of sound."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKENS_PER_SECOND = 3.5  # of ordinary speech


class Source:
    """Sequences that are given the same object share its keys and values."""

    def __init__(self, values: NDArray[np.float32], length: int, expected_tokens: int) -> None:
        self.values = values
        """Samples at 16 kHz, or features as [frame, band]. The first encoder to read samples replaces them."""
        self.encoded: NDArray[Any] | None = None
        """The target's encoder's output, kept only if a draft borrows it."""
        self.length = length  # in the encoder's rows
        self.expected_tokens = expected_tokens  # a guess at the output's length, for the controller
        self.may_recur = True
        """While it is set, the pages outlast the sequences, unless others need the room."""
        self.key = hashlib.sha256(f"{values.shape}".encode() + values.tobytes()).digest()

    def close(self) -> None:
        """No further sequence will read it. Any thread may say so."""
        self.may_recur = False
