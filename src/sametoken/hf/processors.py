"""transformers builds its logits processors for the padded batch. These are the same ones for one unpadded row."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from ..backends.sampling import SamplingMetadata
from ..errors import ArgumentError
from ..sampling.logits_processor import LogitsProcessor, LogitsRow
from .call import Call, unpadded

_MIN_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
_WHISPERS = (transformers.SuppressTokensAtBeginLogitsProcessor, transformers.WhisperTimeStampLogitsProcessor)
# The last steps of a list, as far as the engine's own sampler does them. That lets a draft follow the same noise.
_NATIVE_STEPS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
    transformers.LogitNormalization: None,
}


@dataclass
class RowProcessors:
    deciding: list[Any]  # run in torch, before the engine samples
    native: list[Any]  # done by the engine, and run in torch only to report `scores`
    sampling: dict[str, Any]  # the engine's parameters for those
    min_tokens: int = 0  # set when that is all that there was to decide


class Processors:
    """Builds those that the config asks for anew for each row."""

    def __init__(self, call: Call, *, in_lockstep: bool) -> None:
        """In lockstep the caller's get the whole batch. Otherwise they are only Whisper's own, which each row gets."""
        self._model, self._config, self._width = call.model, call.config, call.input_ids.shape[1]
        self._sources = unpadded(*call.context.source) if call.context.source else None
        self._whispers = [] if in_lockstep else list(filter(call.is_callers, call.processors))

    def steps_for(self, row: int, token_ids: Any) -> list[Any]:
        """`token_ids` is [1, length]. `max_length` and `min_length` count the padded width, as in transformers."""
        config, num_pads = copy.copy(self._config), self._width - token_ids.shape[1]
        config.max_length, config.min_length = config.max_length - num_pads, max((config.min_length or 0) - num_pads, 0)
        config.num_return_sequences, length = 1, token_ids.shape[1]
        whispers = [_begun_at(step, length) if type(step) in _WHISPERS else step for step in self._whispers]
        steps: list[Any] = self._model._get_logits_processor(  # noqa: SLF001 (the only maker of a config's processors)
            generation_config=config,
            input_ids_seq_length=length,
            encoder_input_ids=token_ids.new_tensor([self._sources[row].token_ids]) if self._sources else token_ids,
            logits_processor=transformers.LogitsProcessorList(whispers),
            device=token_ids.device,
            model_kwargs={},
        )
        return steps

    def for_row(self, row: int, token_ids: Any, *, reports_scores: bool) -> RowProcessors:
        """The same, with as many as possible left to the engine's sampler."""
        config, steps = self._config, self.steps_for(row, token_ids)
        min_tokens = max((config.min_length or 0) - self._width, 0)
        result = RowProcessors(steps, [], {"temperature": float(bool(config.do_sample))})
        while steps and type(steps[-1]) in _NATIVE_STEPS:
            result.native.insert(0, steps.pop())
            if name := _NATIVE_STEPS[type(result.native[0])]:
                result.sampling[name] = getattr(config, name)
        if result.sampling.get("top_p") == 0:  # transformers keeps the likeliest token
            result.sampling |= {"top_p": 1.0, "top_k": 1}
        if steps and not reports_scores and all(type(s) in _MIN_LENGTHS for s in steps):
            result.deciding, result.min_tokens = [], min_tokens
        return result


def _begun_at(step: Any, index: int) -> Any:
    step = copy.copy(step)
    step.set_begin_index(index)
    return step


@dataclass
class RowLogitsProcessor(LogitsProcessor):
    """Runs one row's processors and stopping criteria for the engine, and keeps what the output needs."""

    token_ids: Any  # [1, length], on the caller's device
    processors: RowProcessors
    criteria: Sequence[Any]
    keeps_scores: bool
    keeps_logits: bool
    kept_scores: list[Any] = field(default_factory=list)
    kept_logits: list[Any] = field(default_factory=list)

    @property
    def steps(self) -> list[Any]:
        return self.processors.deciding

    @property
    def is_needed(self) -> bool:
        return bool(self.processors.deciding or self.criteria or self.keeps_scores or self.keeps_logits)

    @property
    def reads_logits(self) -> bool:
        return bool(self.processors.deciding or self.keeps_scores or self.keeps_logits)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        if not self.reads_logits:
            return metadata
        scores = torch.from_numpy(logits.read())[None].to(self.token_ids.device)
        if self.keeps_logits:
            self.kept_logits.append(scores.clone())
        scores = apply_steps(self.processors.deciding, self.token_ids, scores)
        if self.keeps_scores:
            self.kept_scores.append(apply_steps(self.processors.native, self.token_ids, scores.clone()))
        return metadata._replace(adjusted=scores[0].float().cpu().numpy())

    def commit(self, token_id: int) -> bool:
        self.token_ids = torch.cat([self.token_ids, self.token_ids.new_tensor([[token_id]])], dim=1)
        scores = tuple(self.kept_scores) if self.keeps_scores else None
        verdicts = [bool(torch.as_tensor(criterion(self.token_ids, scores)).any()) for criterion in self.criteria]
        return any(verdicts)


def apply_steps(steps: list[Any], token_ids: Any, scores: Any) -> Any:
    for step in steps:
        shape, scores = scores.shape, step(token_ids, scores)
        if not torch.is_tensor(scores) or scores.shape != shape:
            raise ArgumentError(f"{type(step).__name__} must return scores of the shape it was given, {tuple(shape)}")
    return scores
