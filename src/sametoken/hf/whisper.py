"""Whisper in the drop-in. transformers keeps its loop over windows and temperatures, and the engine runs the model."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.generation.logits_process import WhisperNoSpeechDetection
from transformers.generation.utils import GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput, ModelOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from ..engine.encoder_input import EncoderInput
from ..engine.prompts import TokenizedPrompt
from ..errors import ArgumentError
from ..inputs import SamplingParams
from ..sampling.logits_processor import AllowedTokens
from ..speech.log_mel import SAMPLE_RATE, SAMPLES_PER_ROW, TOKENS_PER_SECOND
from ..utils import checks
from . import caches, fallback, refusals
from .arguments import as_argument_errors, make_call, merged_config, resolve
from .call import Call, Context, unpadded
from .converted import Lease
from .edits import attention_implementation
from .generation import BatchSize, lease_for, run_on, target_for, with_cache

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


def generate(model: Any, features: Any, draft_model: Any, own: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """`own` has sametoken's options, the streamer, the tokenizer and the cache."""
    num_bands = model.config.num_mel_bins
    if not torch.is_tensor(features) or features.shape[1:-1] != (num_bands,) or not features.numel():
        shown = tuple(features.shape) if torch.is_tensor(features) else checks.describe(features)
        raise ArgumentError(f"input_features must be a tensor of [batch, {num_bands}, frames], not {shown}")
    with as_argument_errors():
        settings = {name: value for name, value in kwargs.items() if hasattr(model.generation_config, name)}
        config = merged_config(model, kwargs["generation_config"], settings)
    refusals.check_config(config)
    refusals.check_inputs(kwargs.get("decoder_input_ids"), kwargs, "decoder_")
    for name in ("decoder_attention_mask", "decoder_position_ids"):
        if kwargs.get(name) is not None and kwargs.get("decoder_input_ids") is None:
            raise ArgumentError(f"{name} needs decoder_input_ids")
    given = {name: value for name, value in kwargs.items() if value is not None}
    if len(given.get("decoder_input_ids", features)) != len(features):
        raise ArgumentError(f"decoder_input_ids must have a row for each of the {len(features)} in input_features")
    num_rows = len(features) * max(config.num_return_sequences or 1, config.num_beams or 1)
    size = BatchSize(num_rows, None, any(given.get(name) for name in _CALLBACKS))
    (target, state), implementation = target_for(model, own["options"]), attention_implementation(model)
    leased = lease_for(target, model, draft_model, config, own["options"], size) if target else contextlib.nullcontext()
    with leased as lease, torch.no_grad():
        positions = given.pop("decoder_position_ids", None)
        stand_in = _StandIn(model, lease, given.get("decoder_input_ids"), positions, own | {"state": state})
        try:
            with contextlib.closing(stand_in), as_argument_errors(lambda: stand_in.is_running):
                result = stand_in.generate(features, **given)
        finally:
            if attention_implementation(model) != implementation:  # token timestamps switch it
                model.set_attn_implementation(implementation)
    first = stand_in.first_call
    if isinstance(result, ModelOutput) and first and first.config.use_cache:  # only a single window's result is one
        context = first.context.before_last_of(result.sequences)
        result["cache"] = (
            first.cache if first.reads_cache else caches.for_result(model, first.config, None, context, state)
        )
    return result


class _NoSpeechDetection(WhisperNoSpeechDetection):  # type: ignore[misc]
    """Reports what the engine has scored. transformers' own would run the torch model."""

    no_speech_prob: Sequence[float] = ()

    def __init__(self, original: Any) -> None:
        super().__init__(original.no_speech_token, original.start_of_trans_offset)
        self.set_begin_index(original.begin_index)


class _Windows(transformers.GenerationMixin):  # type: ignore[misc]
    """Takes the calls that Whisper's `generate` makes to its base class."""

    def __init__(
        self, model: Any, lease: Lease | None, first_ids: Any, first_positions: Any, own: dict[str, Any]
    ) -> None:
        """With no lease, the caller's own model runs."""
        self._whisper, self._lease, self._own = model, lease, own
        self._first_ids, self._first_positions = first_ids, first_positions
        self._positions: dict[tuple[bytes, str], Any] = {}
        self._windows: dict[bytes, EncoderInput] = {}
        self.is_running = False
        self.first_call: Call | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whisper, name)

    def generate(
        self, features: Any, *, generation_config: Any, logits_processor: Any, stopping_criteria: Any, **kwargs: Any
    ) -> Any:
        model, own, windows = self._whisper, self._own, self._windows_of(features)
        del kwargs["attention_mask"]  # over the frames, which the model never masks
        processors = [each for each in logits_processor or () if not isinstance(each, WhisperNoSpeechDetection)]
        kwargs["encoder_outputs"] = BaseModelOutput(features)  # with one given, transformers runs no encoder
        prepared = resolve(model, features, generation_config, processors, stopping_criteria, own["tokenizer"], kwargs)
        del prepared["encoder_outputs"]
        prepared.pop("input_features", None)
        prepared["attention_mask"] = prepared.pop("decoder_attention_mask", None)
        if (positions := self._positions_of(kwargs["decoder_input_ids"], windows)) is not None:
            positions = positions.repeat_interleave(len(prepared["input_ids"]) // len(positions), 0)  # for each beam
        prepared["position_ids"] = positions
        call = make_call(model, None, own["options"], own["streamer"], features=features, **prepared)
        if not self.first_call:  # a passed cache is for the first window
            caches.check_length(call.input_ids, call.context.mask, own["cache"])
            call = with_cache(replace(call, cache=own["cache"]), own["state"])
        self.is_running, self.first_call = True, self.first_call or call
        for detector in (each for each in logits_processor or () if isinstance(each, WhisperNoSpeechDetection)):
            detector.no_speech_prob = self._no_speech(detector, call.context, windows)
        result = run_on(self._lease, call, own["state"], windows)
        self.is_running = False
        return replace(result, cache=None) if isinstance(result, ModelOutput) else result  # Whisper would read it

    def close(self) -> None:
        for window in self._windows.values():
            window.close()

    def _windows_of(self, features: Any) -> list[EncoderInput]:
        """Those of the last call stay, if they are wanted again: for the language, the text, and then fallbacks."""
        length = self._whisper.config.max_source_positions
        expected_tokens = round(TOKENS_PER_SECOND * length * SAMPLES_PER_ROW / SAMPLE_RATE / 2)
        padded = torch.nn.functional.pad(features[..., : 2 * length], (0, max(2 * length - features.shape[-1], 0)))
        rows = [EncoderInput(np.ascontiguousarray(row.T), expected_tokens) for row in padded.float().cpu().numpy()]
        earlier, self._windows = self._windows, {row.key: self._windows.get(row.key, row) for row in rows}
        for key in earlier.keys() - self._windows.keys():
            earlier[key].close()
        return [self._windows[row.key] for row in rows]

    def _positions_of(self, ids: Any, windows: Sequence[EncoderInput]) -> Any:
        """The caller's positions go with the caller's rows, of which a fallback repeats some."""
        keys = [(window.key, repr(row)) for window, row in zip(windows, ids.tolist(), strict=True)]
        if ids is self._first_ids and self._first_positions is not None:
            self._positions = dict(zip(keys, self._first_positions.expand(len(ids), -1), strict=True))
            return self._first_positions
        return torch.stack([self._positions[key] for key in keys]) if self._positions.keys() >= set(keys) else None

    def _no_speech(self, detector: Any, context: Context, windows: Sequence[EncoderInput]) -> list[float]:
        end, token = max(detector.begin_index - detector.start_of_trans_offset, 0) + 1, detector.no_speech_token
        prompts = unpadded(context.ids[:, :end], context.mask[:, :end])
        if not self._lease:
            return [float(logits.softmax(0)[token]) for logits in self._torch_logits(context.features, prompts)]
        requests = [
            self._lease.inputs.scoring_request(prompt, [token], SamplingParams(), window)
            for prompt, window in zip(prompts, windows, strict=True)
        ]
        return [float(np.exp(output.prompt_scores[0].logprob)) for output in self._lease.run(requests)]

    def _torch_logits(self, features: Any, prompts: Sequence[TokenizedPrompt]) -> list[Any]:
        """For the token after each prompt, from the caller's own model and each row alone."""
        model, found = self._whisper, []
        with fallback.as_it_stands(model):
            for row, prompt in zip(features.to(model.device, model.dtype), prompts, strict=True):
                ids = torch.tensor([prompt.token_ids], device=model.device)
                window = row[None, :, : 2 * model.config.max_source_positions]
                found.append(model(window, decoder_input_ids=ids, use_cache=False).logits[0, -1].float())
        return found


class _StandIn(WhisperGenerationMixin, _Windows):  # type: ignore[misc]
    """What Whisper's `generate` takes for the model."""

    def detect_language(self, input_features: Any, generation_config: Any, **_: Any) -> Any:
        start = TokenizedPrompt([generation_config.decoder_start_token_id])
        languages = sorted(generation_config.lang_to_id.values())
        if not self._lease:
            rows = self._torch_logits(input_features, [start] * len(input_features))
            return torch.tensor([languages[logits[languages].argmax()] for logits in rows])
        requests = [
            self._lease.inputs.token_request(
                start, SamplingParams(max_tokens=1), encoder_input=window, logits_processor=AllowedTokens(languages)
            )
            for window in self._windows_of(input_features)
        ]
        return torch.tensor([output.token_ids[0] for output in self._lease.run(requests)])

    def _extract_token_timestamps(
        self, outputs: Any, heads: Any, time_precision: float = 0.02, num_frames: Any = None, num_input_ids: int = 0
    ) -> Any:
        """Each row by itself. transformers would align the padding after a short one too."""
        sequences, end = outputs["sequences"], self.generation_config.eos_token_id
        times = torch.zeros(sequences.shape, device=sequences.device)
        for row, ids in enumerate(sequences[:, num_input_ids:].tolist()):
            count = ids.index(end) + 1 if end in ids else len(ids)
            steps = [[layer[row : row + 1] for layer in step] for step in outputs["cross_attentions"][:count]]
            alone = GenerateEncoderDecoderOutput(
                sequences[row : row + 1, : num_input_ids + count], cross_attentions=steps
            )
            frames = None if num_frames is None else int(num_frames[row * len(num_frames) // len(sequences)])
            (own,) = super()._extract_token_timestamps(alone, heads, time_precision, frames, num_input_ids)
            times[row, : len(own)], times[row, len(own) :] = own, own[-1]
        return times

    @staticmethod
    def _setup_no_speech_detection(logits_processor: list[Any], *_: Any) -> None:
        logits_processor[:] = [
            _NoSpeechDetection(each) if type(each) is WhisperNoSpeechDetection else each for each in logits_processor
        ]
