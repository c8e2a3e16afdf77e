"""Whisper in the drop-in. transformers keeps its loop over windows and temperatures, and the engine runs the model."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.logits_process import WhisperNoSpeechDetection
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from .. import checks
from ..assembly.prompts import Unpadded, unpad
from ..engine.request import Request
from ..errors import ArgumentError, SametokenError
from ..models.mel import SAMPLE_RATE, SAMPLES_PER_ROW
from ..request import Prompt, SamplingParams
from ..runtime.source import TOKENS_PER_SECOND, Source
from ..speech.rules import OneOf
from . import refusals
from .arguments import as_argument_errors, make_call, resolve
from .generation import Loan, borrow, run_on


def generate(model: Any, features: Any, draft_model: Any, own: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """`own` has the seed, the streamer and the tokenizer."""
    num_bands = model.config.num_mel_bins
    if not torch.is_tensor(features) or features.shape[1:-1] != (num_bands,) or not features.numel():
        shown = tuple(features.shape) if torch.is_tensor(features) else checks.describe(features)
        raise ArgumentError(f"input_features must be a tensor of [batch, {num_bands}, frames], not {shown}")
    with as_argument_errors():
        settings = {name: value for name, value in kwargs.items() if hasattr(model.generation_config, name)}
        config, _ = model._prepare_generation_config(kwargs["generation_config"], **settings)
    refusals.check_config(config)
    refusals.check_inputs(kwargs.get("decoder_input_ids"), kwargs, "decoder_")
    for name in ("decoder_attention_mask", "decoder_position_ids"):
        if kwargs.get(name) is not None and kwargs.get("decoder_input_ids") is None:
            raise ArgumentError(f"{name} needs decoder_input_ids")
    given = {name: value for name, value in kwargs.items() if value is not None}
    if len(given.get("decoder_input_ids", features)) != len(features):
        raise ArgumentError(f"decoder_input_ids must have a row for each of the {len(features)} in input_features")
    implementation, num_rows = model.config._attn_implementation, len(features) * (config.num_return_sequences or 1)
    with borrow(model, draft_model, config, num_rows, None) as loan, torch.no_grad():
        stand_in = _StandIn(model, loan, given.get("decoder_input_ids"), given.pop("decoder_position_ids", None), own)
        try:
            with contextlib.closing(stand_in), as_argument_errors(unless=lambda: stand_in.is_running):
                return stand_in.generate(features, **given)
        finally:
            model.config._attn_implementation = implementation  # token timestamps switch it


class _Windows(transformers.GenerationMixin):  # type: ignore[misc]
    """Takes the calls that Whisper's `generate` makes to its base class."""

    def __init__(self, model: Any, loan: Loan, first_ids: Any, first_positions: Any, own: dict[str, Any]) -> None:
        self._whisper, self._loan, self._own = model, loan, own
        self._first_ids, self._first_positions = first_ids, first_positions
        self._positions: dict[tuple[bytes, str], Any] = {}
        self._sources: dict[bytes, Source] = {}
        self.is_running = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whisper, name)

    def generate(
        self, features: Any, *, generation_config: Any, logits_processor: Any, stopping_criteria: Any, **kwargs: Any
    ) -> Any:
        model, own, sources = self._whisper, self._own, self._sources_of(features)
        del kwargs["attention_mask"]  # over the frames, which the model never masks
        processors = [each for each in logits_processor or () if not isinstance(each, WhisperNoSpeechDetection)]
        kwargs["encoder_outputs"] = BaseModelOutput(features)  # with one given, transformers runs no encoder
        prepared = resolve(model, features, generation_config, processors, stopping_criteria, own["tokenizer"], kwargs)
        del prepared["encoder_outputs"]
        prepared.pop("input_features", None)
        prepared["attention_mask"] = prepared.pop("decoder_attention_mask", None)
        prepared["position_ids"] = self._positions_of(kwargs["decoder_input_ids"], sources)
        call = replace(make_call(model, None, own["seed"], own["streamer"], **prepared), features=features)
        self.is_running = True
        for detector in (each for each in logits_processor or () if isinstance(each, WhisperNoSpeechDetection)):
            detector._no_speech_prob = self._no_speech(detector, call.input_ids, call.attention_mask, sources)
        result = run_on(self._loan, call, sources)
        self.is_running = False
        return result

    def close(self) -> None:
        for source in self._sources.values():
            source.close()

    def _sources_of(self, features: Any) -> list[Source]:
        """Those of the last call stay, if they are wanted again: for the language, the text, and then fallbacks."""
        length = self._whisper.config.max_source_positions
        expected_tokens = round(TOKENS_PER_SECOND * length * SAMPLES_PER_ROW / SAMPLE_RATE / 2)
        padded = torch.nn.functional.pad(features[..., : 2 * length], (0, max(2 * length - features.shape[-1], 0)))
        rows = [Source(np.ascontiguousarray(row.T), length, expected_tokens) for row in padded.float().cpu().numpy()]
        earlier, self._sources = self._sources, {row.key: self._sources.get(row.key, row) for row in rows}
        for key in earlier.keys() - self._sources.keys():
            earlier[key].close()
        return [self._sources[row.key] for row in rows]

    def _positions_of(self, ids: Any, sources: Sequence[Source]) -> Any:
        """The caller's positions go with the caller's rows, of which a fallback repeats some."""
        keys = [(source.key, repr(row)) for source, row in zip(sources, ids.tolist(), strict=True)]
        if ids is self._first_ids and self._first_positions is not None:
            self._positions = dict(zip(keys, self._first_positions.expand(len(ids), -1), strict=True))
            return self._first_positions
        return torch.stack([self._positions[key] for key in keys]) if self._positions.keys() >= set(keys) else None

    def _no_speech(self, detector: Any, ids: Any, mask: Any, sources: Sequence[Source]) -> list[float]:
        end, requests = max(detector.begin_index - detector.start_of_trans_offset, 0) + 1, []
        for row, source in enumerate(sources):
            prompt = unpad(Prompt(ids[row, :end], None if mask is None else mask[row, :end]))
            requests.append(self._loan.intake.scoring(prompt, [detector.no_speech_token], SamplingParams(), source))
        return [float(np.exp(request.scores[0].logprob)) for request in self._finished(requests)]

    def _finished(self, requests: list[Request]) -> list[Request]:
        engine = self._loan.engine
        engine.submit(requests)
        while engine.has_work:
            engine.step()
        for row, request in enumerate(requests):
            if request.error:
                raise SametokenError(f"row {row}: {request.error}")
        return requests


class _StandIn(WhisperGenerationMixin, _Windows):  # type: ignore[misc]
    """What Whisper's `generate` takes for the model."""

    def detect_language(self, input_features: Any, generation_config: Any, **_: Any) -> Any:
        start, languages = Unpadded([generation_config.decoder_start_token_id]), generation_config.lang_to_id.values()
        order = self._loan.intake.order(start, SamplingParams(max_tokens=1))
        sources = self._sources_of(input_features)
        requests = [Request(replace(order, source=source), rules=OneOf(languages)) for source in sources]
        return torch.tensor([request.picks[0].token_id for request in self._finished(requests)])

    @staticmethod
    def _setup_no_speech_detection(*_: Any) -> None:
        """It would prepare a pass of the torch model."""
