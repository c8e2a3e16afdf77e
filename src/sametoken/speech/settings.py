"""The arguments of a transcription, checked against the model."""

import contextlib
import logging
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ..errors import ArgumentError, ModelError
from ..inputs import ResolvedParams, SamplingParams
from ..loader.config import Config
from ..models.families.whisper import WhisperEncoder
from ..models.layers import CrossAttention
from ..models.model import Model
from ..text.processor import TextProcessor
from ..utils import checks
from . import silero
from .alignment import Aligner
from .defaults import SpeechDefaults
from .vocabulary import TASKS, Vocabulary

TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_TURBO_LAYERS = (32, 4)

LanguageMode: TypeAlias = Literal["fixed", "followed", "each window"]
_LANGUAGE_MODES: dict[bool | None, LanguageMode] = {False: "fixed", None: "followed", True: "each window"}

_log = logging.getLogger("sametoken")


@dataclass(frozen=True, kw_only=True)
class Settings:
    language: str | None
    task: str
    timestamps: bool
    prompt: list[int]
    max_earlier_tokens: int  # of the prompt and the text so far, together
    keeps_history: bool
    attempts: list[ResolvedParams]
    least_logprob: float  # an attempt with a lower mean is not confident
    likely_no_speech: float  # a log-probability. Above it, a window whose attempt is not confident has no speech
    vad: bool
    word_timestamps: bool
    language_mode: LanguageMode
    amplifies: bool
    aligner: Aligner | None  # for words, for the voice detector's segments, and to find speech that got no text
    cache_salt: bytes = b""  # only recordings with the same one share what the caches hold


def check_settings(
    model: Model,
    text: TextProcessor,
    context_length: int,
    defaults: SpeechDefaults,
    *,
    language: Any = None,
    task: Any = None,
    timestamps: Any = True,
    prompt: Any = None,
    condition_on_previous_text: Any = None,
    temperatures: Any = TEMPERATURES,
    seed: Any = 0,
    num_beams: Any = None,
    length_penalty: Any = None,
    vad: Any = True,
    word_timestamps: Any = False,
    multilingual: Any = None,
    amplify: Any = True,
) -> Settings:
    """It needs no weights."""
    vocabulary, tokenizer = Vocabulary(text, model.vocab_size), text.tokenizer
    task = defaults["task"] if task is None else task
    if checks.one_of("task", task, TASKS) == "translate" and not vocabulary.is_multilingual:
        raise ArgumentError("the model knows only English, so it cannot translate")
    if task == "translate" and _is_turbo(model) and text.generation_config.get("task") != "translate":
        raise ArgumentError(
            "whisper-large-v3-turbo was not trained to translate, and would only transcribe. Use whisper-large-v3."
            ' For a fine-tune that can, set "task": "translate" in its generation_config.json'
        )
    multilingual = None if multilingual is None else checks.flag("multilingual", multilingual)
    if multilingual and (language is not None or not vocabulary.is_multilingual):
        cause = "give no language" if vocabulary.is_multilingual else "the model must know more than English"
        raise ArgumentError(f"multilingual detects the language of each window, so {cause}")
    if checks.flag("vad", vad):
        silero.load_weights()
    is_aligned = checks.flag("word_timestamps", word_timestamps) or vad
    if checks.flag("timestamps", timestamps) and not vocabulary.has_timestamps:
        raise ArgumentError("the model has no timestamp tokens. Turn timestamps off")
    if prompt is not None and not isinstance(prompt, str):
        raise ArgumentError(f"prompt must be a string, not {checks.describe(prompt)}")
    ids = tokenizer.encode(" " + prompt.strip(), add_special_tokens=False) if prompt and prompt.strip() else []
    if any(token >= vocabulary.end for token in ids):
        raise ArgumentError("prompt must be plain text, and it holds one of the model's control tokens")
    if len(ids) > (limit := context_length // 2 - 1):
        _log.info("sametoken: the prompt has %d tokens, and only its last %d are used", len(ids), limit)
    if condition_on_previous_text is None:
        condition_on_previous_text = defaults["condition_on_prev_tokens"]
    code = _language_code(defaults["language"] if language is None and not multilingual else language, vocabulary)
    beams = {"num_beams": num_beams, "length_penalty": length_penalty}
    num_controls = 1 + 2 * vocabulary.is_multilingual + (not timestamps)
    return Settings(
        language=code,
        task=task,
        timestamps=bool(timestamps),
        prompt=ids[-limit:],
        max_earlier_tokens=limit,
        keeps_history=checks.flag("condition_on_previous_text", condition_on_previous_text),
        attempts=[
            defaults.sampling.resolve(each, num_before=num_controls, num_forced=0, is_constrained=False, limit=None)
            for each in _attempts(temperatures, checks.integer("seed", seed), beams)
        ],
        least_logprob=defaults["logprob_threshold"],
        likely_no_speech=math.log(share) if (share := defaults["no_speech_threshold"]) > 0 else -math.inf,
        vad=bool(vad),
        word_timestamps=bool(word_timestamps),
        language_mode="fixed" if code else _LANGUAGE_MODES[multilingual],
        amplifies=checks.flag("amplify", amplify),
        aligner=_aligner(model, text.generation_config, is_aligned),
    )


def _attempts(temperatures: Any, seed: int, beams: dict[str, Any]) -> list[SamplingParams]:
    """A beam search takes the place of greedy decoding."""
    is_lone = isinstance(temperatures, int | float)
    if not (temperatures := [temperatures] if is_lone else checks.items("temperatures", temperatures)):
        raise ArgumentError("temperatures is empty. For no fallback, give just 0")
    if (SamplingParams(**beams).num_beams or 1) > 1 and 0 not in temperatures:
        raise ArgumentError("num_beams does not work with sampling, so temperatures must hold 0")
    return [SamplingParams(temperature=each, seed=seed, **beams if each == 0 else {}) for each in temperatures]


def _is_turbo(model: Model) -> bool:
    """No other Whisper has its shape."""
    layers = model.encoder.layers if isinstance(model.encoder, WhisperEncoder) else ()
    return (len(layers), len(model.layers)) == _TURBO_LAYERS


def _aligner(model: Model, settings: Config, is_needed: bool) -> Aligner | None:
    """If it is not needed, only the few heads that a checkpoint names are worth keeping."""
    layers = [each.heads for each in model.modules() if isinstance(each, CrossAttention)]
    with contextlib.nullcontext() if is_needed else contextlib.suppress(ModelError):
        return Aligner.read(settings, layers) if is_needed or settings.get("alignment_heads") else None
    return None


def _language_code(language: Any, vocabulary: Vocabulary) -> str | None:
    if language is None:
        return None if vocabulary.is_multilingual else "en"
    if not (code := vocabulary.language_code(language)):
        known = ", ".join(vocabulary.known_languages)
        raise ArgumentError(f"the language {checks.describe(language)} is unknown. The model has: {known}")
    return code
