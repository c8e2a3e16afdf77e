"""Whisper's control tokens. Text comes first, then the end token, the controls and the timestamps."""

import hashlib
import re
from typing import Any

from ..errors import ModelError
from ..loader.config import Config
from ..text.processor import TextProcessor
from .languages import CODES

TASKS = ("transcribe", "translate")
_FIRST_MULTILINGUAL_SIZE = 51865
_USUAL_INITIAL_TIMESTAMP = 50


class Vocabulary:
    def __init__(self, text: TextProcessor, size: int) -> None:
        tokenizer, settings = text.tokenizer, text.generation_config

        def find(*names: str) -> int:
            found = (tokenizer.id_of(f"<|{name}|>") for name in names)
            if (token := next((each for each in found if each is not None), size)) >= size:
                raise ModelError(f"the model has no token <|{names[0]}|>, which Whisper needs")
            return token

        self.end, self.start, self.previous = find("endoftext"), find("startoftranscript"), find("startofprev")
        self.no_speech, self.no_timestamps = find("nospeech", "nocaptions"), find("notimestamps")
        self.first_timestamp = self.no_timestamps + 1
        self.has_timestamps = self.first_timestamp < size
        self.tasks = {task: find(task) for task in TASKS}
        self.is_multilingual = settings.flag("is_multilingual", size >= _FIRST_MULTILINGUAL_SIZE)
        controls = {token: tokenizer.token_of(token) for token in range(self.start + 1, self.no_timestamps)}
        codes = {token: re.fullmatch(r"<\|([a-z]{2,3})\|>", name or "") for token, name in controls.items()}
        self.languages = {match[1]: token for token, match in codes.items() if match}
        self.suppressed = _ids(settings, "suppress_tokens", size)
        self.suppressed_first = _ids(settings, "begin_suppress_tokens", size)
        self.max_initial_timestamp = int(settings.number("max_initial_timestamp_index", _USUAL_INITIAL_TIMESTAMP))

    @property
    def known_languages(self) -> list[str]:
        return sorted(self.languages) if self.is_multilingual else ["en"]

    def language_code(self, language: Any) -> str | None:
        """From a code, an English name or a token. None if the model does not know it."""
        name = language.strip().lower().removeprefix("<|").removesuffix("|>") if isinstance(language, str) else ""
        return code if (code := CODES.get(name, name)) in self.known_languages else None

    def digest(self) -> bytes:
        """For fingerprints, which users store: these labels stay, whatever the attributes are called."""
        described = {
            "end": self.end,
            "first_timestamp": self.first_timestamp,
            "has_timestamps": self.has_timestamps,
            "is_multilingual": self.is_multilingual,
            "languages": self.languages,
            "max_initial_timestamp": self.max_initial_timestamp,
            "no_speech": self.no_speech,
            "no_timestamps": self.no_timestamps,
            "previous": self.previous,
            "start": self.start,
            "suppressed": self.suppressed,
            "suppressed_first": self.suppressed_first,
            "tasks": self.tasks,
        }
        return hashlib.sha256(repr(list(described.items())).encode()).digest()


def _ids(settings: Config, key: str, size: int) -> list[int]:
    ids = settings.items(key)
    if not all(type(token) is int for token in ids):
        settings.refuse(f"{key} must be a list of ids")
    return [token for token in ids if 0 <= token < size]
