"""The audio or text that an encoder reads, and that a decoder's cross-attention then attends to."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend, Rows


class FeatureExtractor(Hashable, Protocol):
    def compile(self, backend: Backend) -> Callable[[NDArray[np.float32]], NDArray[np.float32]]:
        """A function from raw values to an encoder's input, on the backend's kernels."""


class AlignmentHeads(NamedTuple):
    places: tuple[tuple[int, int], ...]  # (layer, head) pairs
    head_dim: int


class EncoderInput:
    """What a sequence attends to besides its own tokens. Requests that are given the same object share its pages."""

    length = 0  # of a text. Other inputs have their encoder's fixed length
    alignment_heads: AlignmentHeads | None = None
    """For word times: encoding stores these heads' `keys`, and each request's output holds their queries."""
    keys: Sequence[NDArray[Any]] = ()

    def __init__(
        self, values: NDArray[Any], expected_tokens: int, feature_extractor: FeatureExtractor | None = None
    ) -> None:
        self.key = hashlib.sha256(f"{values.shape}".encode() + values.tobytes()).digest()
        self.expected_tokens = expected_tokens  # an estimate of the output's length, or 0, for the draft controller
        self.may_recur = True
        """While this is true, the input's pages are kept between requests, unless others need the room."""
        # The rest belongs to the engine once a request has been submitted.
        self.values, self.feature_extractor = values, feature_extractor
        self.encoder_output: Rows | None = None  # the target's, kept only if a draft model shares it

    def close(self) -> None:
        """Promise that no further request will use this input. Any thread may call it."""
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
