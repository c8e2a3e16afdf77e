"""The arguments of a transcription, checked against the model."""

from dataclasses import dataclass, replace
from typing import Any

from ..errors import ArgumentError
from ..inputs import SamplingParams
from ..text.tokenizer import Tokenizer
from ..utils import checks
from .languages import CODES
from .vocabulary import TASKS, Vocabulary

TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True, kw_only=True)
class Settings:
    language: str | None
    task: str
    timestamps: bool
    prompt: list[int]
    max_earlier_tokens: int  # of the prompt and the text so far, together
    keeps_history: bool
    attempts: list[SamplingParams]


def check_settings(
    vocabulary: Vocabulary,
    tokenizer: Tokenizer,
    context_length: int,
    *,
    language: Any = None,
    task: Any = "transcribe",
    timestamps: Any = True,
    prompt: Any = None,
    condition_on_previous_text: Any = False,
    temperatures: Any = TEMPERATURES,
    seed: Any = 0,
    num_beams: Any = 1,
    length_penalty: Any = 1.0,
) -> Settings:
    if checks.one_of("task", task, TASKS) == "translate" and not vocabulary.is_multilingual:
        raise ArgumentError("the model knows only English, so it cannot translate")
    if checks.flag("timestamps", timestamps) and not vocabulary.has_timestamps:
        raise ArgumentError("the model has no timestamp tokens. Turn timestamps off")
    if prompt is not None and not isinstance(prompt, str):
        raise ArgumentError(f"prompt must be a string, not {checks.describe(prompt)}")
    ids = tokenizer.encode(" " + prompt.strip(), add_special_tokens=False) if prompt and prompt.strip() else []
    if any(token >= vocabulary.end for token in ids):
        raise ArgumentError("prompt must be plain text, and it holds one of the model's control tokens")
    if len(ids) > (limit := context_length // 2 - 1):
        raise ArgumentError(f"prompt has {len(ids)} tokens, and the model takes {limit}")
    temperatures = (
        [temperatures] if isinstance(temperatures, int | float) else checks.items("temperatures", temperatures)
    )
    if not temperatures:
        raise ArgumentError("temperatures is empty. For no fallback, give just 0")
    seed = checks.integer("seed", seed)
    attempts = [SamplingParams(max_tokens=None, temperature=each, seed=seed) for each in temperatures]
    beams = {"num_beams": num_beams, "length_penalty": length_penalty}
    if SamplingParams(**beams).num_beams > 1 and all(each.temperature for each in attempts):
        raise ArgumentError("num_beams does not work with sampling, so temperatures must hold 0")
    return Settings(
        language=_language_code(language, vocabulary),
        task=task,
        timestamps=bool(timestamps),
        prompt=ids,
        max_earlier_tokens=limit,
        keeps_history=checks.flag("condition_on_previous_text", condition_on_previous_text),
        attempts=[replace(each, **beams) if not each.temperature else each for each in attempts],
    )


def _language_code(language: Any, vocabulary: Vocabulary) -> str | None:
    if language is None:
        return None if vocabulary.is_multilingual else "en"
    known = sorted(vocabulary.languages) if vocabulary.is_multilingual else ["en"]
    name = language.strip().lower() if isinstance(language, str) else ""
    if (code := CODES.get(name, name)) not in known:
        raise ArgumentError(f"the language {checks.describe(language)} is unknown. The model has: {', '.join(known)}")
    return code
