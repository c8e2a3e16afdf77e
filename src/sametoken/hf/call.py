"""A call of `generate` once transformers has resolved it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..engine.prompts import TokenizedPrompt, unpad
from ..inputs import Prompt
from ..utils import checks


class Options(NamedTuple):
    """The arguments that are sametoken's own."""

    seed: int | None = None
    threads: int | None = None
    quantize: Any = None
    fallback: bool = True


class Source(NamedTuple):
    """The padded input of a text encoder, with a row for each of the decoder's."""

    input_ids: Any
    attention_mask: Any


@dataclass(frozen=True, kw_only=True)
class Call:
    """Rows are repeated for `num_return_sequences`, but a beam search has only one."""

    model: Any
    draft_model: Any
    config: Any
    input_ids: Any
    attention_mask: Any
    position_ids: Any
    processors: list[Any]
    criteria: Any
    streamer: Any
    options: Options
    features: Any = None
    source: Source | None = None

    @property
    def max_new_tokens(self) -> int:
        return int((self.criteria.max_length or self.config.max_length) - self.input_ids.shape[1])

    @property
    def num_beams(self) -> int:
        return int(self.config.num_beams or 1)

    @property
    def num_repeats(self) -> int:
        """How many rows each of the caller's has become."""
        return 1 if self.num_beams > 1 else int(self.config.num_return_sequences or 1)

    @property
    def pad_id(self) -> int | None:
        """As in transformers, the first end token stands in for a missing pad token, and among beams for a 0."""
        pad, eos = self.config.pad_token_id, self.config.eos_token_id
        ids = next((ids for ids in (pad or None if self.num_beams > 1 else pad, eos, pad) if ids is not None), None)
        return None if ids is None else int(torch.as_tensor(ids).flatten()[0])


def unpadded(input_ids: Any, attention_mask: Any, position_ids: Any = None) -> list[TokenizedPrompt]:
    rows = input_ids.tolist()
    masks = [None] * len(rows) if attention_mask is None else attention_mask.tolist()
    positions = [None] if position_ids is None else position_ids.tolist()
    prompts = []
    for index, row in enumerate(rows):
        with checks.naming(f"row {index}"):
            prompts.append(unpad(Prompt(row, masks[index], positions[index % len(positions)])))
    return prompts
