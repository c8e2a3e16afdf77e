"""What a Whisper checkpoint's generation config sets for the arguments that a caller leaves unset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from ..loader.checkpoint import Checkpoint
from ..loader.config import Config
from ..models.model import Model
from ..sampling.defaults import WAY_OUT, SamplingDefaults
from .vocabulary import TASKS, Vocabulary

USUAL: dict[str, Any] = {
    "language": None,
    "task": "transcribe",
    "condition_on_prev_tokens": False,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}
"""Whisper's own settings, by transformers' names, with their values where the checkpoint has none."""

_USUAL_COMPRESSION_RATIOS = (1.35, 2.4)  # transformers' and OpenAI's, for which the check for repetition stands
_UNSUPPORTED = ("stop", "encoder_no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id")
# The vocabulary has the suppressed tokens, and transformers' Whisper takes no temperature from the checkpoint.
_NOT_FOR_SAMPLING = ("suppress_tokens", "begin_suppress_tokens", "temperature", "do_sample")


@dataclass(frozen=True)
class SpeechDefaults:
    """An instance with no settings stands for a checkpoint that has none, as OpenAI's do."""

    own: Mapping[str, Any] = field(default_factory=dict)
    """Those of `USUAL` that have another value."""
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)

    @classmethod
    def read(cls, checkpoint: Checkpoint, model: Model, vocabulary: Vocabulary) -> Self:
        config = checkpoint.read_json("generation_config.json")
        if config.get("compression_ratio_threshold") not in (None, *_USUAL_COMPRESSION_RATIOS):
            _refuse(config, "compression_ratio_threshold")
        if config.get("prompt_condition_type", "all-segments") != "all-segments":
            _refuse(config, "prompt_condition_type")
        own = _language_and_task(config, checkpoint.config, vocabulary) | _checks(config)
        sampling = SamplingDefaults.read(checkpoint, model.vocab_size, frozenset([vocabulary.end]), has_encoder=False)
        settings = {name: value for name, value in sampling.settings.items() if name not in _NOT_FOR_SAMPLING}
        for name in (name for name in _UNSUPPORTED if name in settings):
            _refuse(config if config.values else checkpoint.config, "stop_strings" if name == "stop" else name)
        # In transformers' Whisper, max_length does not count the prompt.
        if (most := settings.pop("max_length", model.max_position_embeddings)) < model.max_position_embeddings:
            settings.setdefault("max_new_tokens", most)
        return cls({name: value for name, value in own.items() if value != USUAL[name]}, SamplingDefaults(settings))

    def __getitem__(self, name: str) -> Any:
        return self.own.get(name, USUAL[name])


def _language_and_task(config: Config, model_config: Config, vocabulary: Vocabulary) -> dict[str, Any]:
    """As in transformers, forced_decoder_ids counts only where neither is named."""
    language, task = config.get("language"), config.get("task")
    if language is None and task is None:
        return _forced(config, vocabulary) if config.get("forced_decoder_ids") else _inherited(model_config, vocabulary)
    if language is not None and not (language := vocabulary.language_code(language)):
        _refuse(config, "language")
    if task not in (None, *(TASKS if vocabulary.is_multilingual else TASKS[:1])):
        _refuse(config, "task")
    return {"language": language, "task": task or USUAL["task"]}


def _inherited(model_config: Config, vocabulary: Vocabulary) -> dict[str, Any]:
    """OpenAI's config.json forces English, and fine-tunes for any language carry that along."""
    forced = _forced(model_config, vocabulary)
    return {} if forced == {"language": "en", "task": "transcribe"} else forced


def _forced(config: Config, vocabulary: Vocabulary) -> dict[str, Any]:
    """The token for no timestamps does not count, since OpenAI's checkpoints force it too."""
    meanings: dict[int | None, dict[str, str]] = {None: {}, vocabulary.no_timestamps: {}}
    if vocabulary.is_multilingual:
        meanings |= {token: {"language": code} for code, token in vocabulary.languages.items()}
        meanings |= {token: {"task": task} for task, token in vocabulary.tasks.items()}
    else:
        meanings |= {vocabulary.languages.get("en"): {}, vocabulary.tasks["transcribe"]: {}}
    forced: dict[str, Any] = {}
    for pair in config.items("forced_decoder_ids"):
        if not isinstance(pair, list) or len(pair) != 2 or pair[1] not in list(meanings):
            _refuse(config, "forced_decoder_ids")
        forced |= meanings[pair[1]]
    return forced


def _checks(config: Config) -> dict[str, Any]:
    values = {name: config.get(name, USUAL[name]) for name in ("logprob_threshold", "no_speech_threshold")}
    for name in (name for name, value in values.items() if type(value) not in (int, float)):
        _refuse(config, name)
    return values | {"condition_on_prev_tokens": config.flag("condition_on_prev_tokens", False)}


def _refuse(config: Config, name: str) -> NoReturn:
    config.refuse(f"{name}={config.get(name)!r} cannot be honoured in a transcript. {WAY_OUT}")
