"""A call of `generate` once transformers has resolved it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

from ..engine.prompts import TokenizedPrompt, unpad
from ..inputs import Prompt
from ..utils import checks

# They keep no state, and judge each row by its own tokens or by the clock.
_ROW_WISE_CRITERIA = (
    transformers.MaxLengthCriteria,
    transformers.EosTokenCriteria,
    transformers.StopStringCriteria,
    transformers.MaxTimeCriteria,
)
_WHISPERS_PROCESSORS = (
    transformers.SuppressTokensLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.WhisperTimeStampLogitsProcessor,
)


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


class Context(NamedTuple):
    """All that the model reads for a padded batch. The first three are [row, column]."""

    ids: Any
    mask: Any
    positions: Any
    source: Source | None = None
    features: Any = None

    @classmethod
    def of(cls, ids: Any, mask: Any, positions: Any, source: Source | None = None, features: Any = None) -> "Context":
        mask = torch.ones_like(ids) if mask is None else mask.to(ids.device)
        positions = _counted(mask) if positions is None else positions[: len(ids)].to(ids.device).expand_as(ids)
        return cls(ids, mask, positions, source, features)

    @property
    def has_own_positions(self) -> bool:
        return bool(((self.positions != _counted(self.mask)) & self.mask.bool()).any())

    def row(self, index: int) -> "Context":
        """Alone, and without its pads."""
        ids, mask, positions = (each[index][self.mask[index].bool()][None] for each in self[:3])
        read = self.source and self.source.input_ids[index][self.source.attention_mask[index].bool()][None]
        source = self.source and Source(read, torch.ones_like(read))
        return Context(ids, mask, positions, source, None if self.features is None else self.features[index][None])

    def repeated(self, count: int) -> "Context":
        """A copy with each row so many times."""

        def repeat(rows: Any) -> Any:
            return None if rows is None else rows.repeat_interleave(count, 0)

        source = self.source and Source(*map(repeat, self.source))
        return Context(repeat(self.ids), repeat(self.mask), repeat(self.positions), source, repeat(self.features))

    def before_last_of(self, sequences: Any) -> "Context":
        """What the model has read when it has generated these."""
        old = self.repeated(len(sequences) // len(self.ids))
        new = sequences[:, self.ids.shape[1] : -1].to(old.ids)
        last = old.positions.gather(1, old.mask.long().cumsum(1).argmax(1, keepdim=True))
        added = (new, torch.ones_like(new), last + torch.ones_like(new).cumsum(1))
        ids, mask, positions = (torch.cat(pair, dim=1) for pair in zip(old[:3], added, strict=True))
        return old._replace(ids=ids, mask=mask, positions=positions)


def _counted(mask: Any) -> Any:
    return (mask.long().cumsum(1) - 1).clamp(min=0)


@dataclass(frozen=True, kw_only=True)
class Call:
    """Rows are repeated for `num_return_sequences`, but a beam search has only one."""

    model: Any
    draft_model: Any
    config: Any
    input_ids: Any  # as processors and criteria see them
    context: Context  # it has other ids only where a cache stands for them
    cache: Any  # the caller's
    processors: list[Any]  # as transformers has built them for the padded batch
    given_processors: list[Any]  # those that the caller passed
    criteria: Any
    streamer: Any
    options: Options
    reads_cache: bool = False  # whether only the contents of the caller's cache can tell the result

    def is_callers(self, processor: Any) -> bool:
        """Whether the config did not ask for it. `prefix_allowed_tokens_fn` is the caller's too."""
        kind, is_given = type(processor), any(processor is each for each in self.given_processors)
        is_from_config = kind.__module__.startswith("transformers.") and not is_given
        return not is_from_config or kind is transformers.PrefixConstrainedLogitsProcessor

    @property
    def has_callbacks(self) -> bool:
        """Whether any code of the caller's must see the whole batch at each step."""
        known = _WHISPERS_PROCESSORS if self.context.features is not None else ()
        has_processors = any(type(each) not in known for each in filter(self.is_callers, self.processors))
        return has_processors or any(type(each) not in _ROW_WISE_CRITERIA for each in self.criteria)

    @property
    def keeps_scores(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_scores)

    @property
    def keeps_logits(self) -> bool:
        return bool(self.config.return_dict_in_generate and self.config.output_logits)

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
