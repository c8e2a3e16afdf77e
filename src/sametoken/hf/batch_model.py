"""What the drop-in's own decoding loops ask of a model."""

from collections.abc import Collection
from typing import Any, Protocol


class BatchModel(Protocol):
    """Where the logits come from. A prompt has one row, or one for each beam."""

    def logits(self) -> Any:
        """[row, token], for the next token. Those of a prompt that has ended mean nothing."""

    def logprobs(self, rounded: Any) -> Any:
        """Of the last logits, given torch's."""
        return rounded

    def reorder(self, parents: list[int]) -> None:
        """Each row becomes a copy of its parent, which is a beam of the same prompt."""
        return

    def append(self, token_ids: list[int], ended: Collection[int]) -> None:
        """One token for each row. The prompts that have ended need no more logits."""
