"""A sequence is its tokens and their positions. There is no padding inside the engine."""

import hashlib
from array import array

from ..backends.interface import PAGE_SIZE
from ..sampling.sampler import Sampler
from .source import Source


class TokenSequence:
    def __init__(
        self, prompt: list[int], prompt_positions: list[int] | None, sampler: Sampler, source: Source | None = None
    ) -> None:
        self.source = source
        self.token_ids = list(prompt)
        """The prompt and the committed output. It only grows, and never holds a draft."""
        self.num_prompt_tokens = len(prompt)
        self.sampler = sampler
        self._given_positions = prompt_positions or []
        self._position_shift = prompt_positions[-1] + 1 - len(prompt) if prompt_positions else 0
        self._page_keys = [source.key if source else b""]  # before the first page, then after each full one

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def context(self) -> int:
        """How many keys its next token attends to."""
        return len(self.token_ids) + (self.source.length if self.source else 0)

    def positions(self, start: int, stop: int) -> list[int]:
        """For the tokens at these indices, which may lie past the end."""
        given = self._given_positions[start:stop]
        return [*given, *range(start + len(given) + self._position_shift, stop + self._position_shift)]

    def key(self, num_tokens: int) -> bytes:
        """A digest of the first `num_tokens` tokens, their positions and the source: all that they depend on."""
        num_pages, rest = divmod(num_tokens, PAGE_SIZE)
        while len(self._page_keys) <= num_pages:
            self._page_keys.append(self._extend_key(len(self._page_keys) - 1, PAGE_SIZE))
        return self._extend_key(num_pages, rest) if rest else self._page_keys[num_pages]

    def _extend_key(self, num_pages: int, count: int) -> bytes:
        start = num_pages * PAGE_SIZE
        content = array("i", [num_pages, *self.token_ids[start : start + count], *self.positions(start, start + count)])
        return hashlib.sha256(content.tobytes() + self._page_keys[num_pages]).digest()
