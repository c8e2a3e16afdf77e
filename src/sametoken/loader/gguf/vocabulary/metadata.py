"""The tokenizer's keys in a GGUF file, read with their types and ranges checked."""

from typing import Any

from gguf import TokenType

from ....utils.checks import describe
from ...config import Config

PREFIX = "tokenizer.ggml."
_MODELS = ("gpt2", "llama", "gemma4")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where a file names no others


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self.metadata, self.model = metadata, metadata.text(PREFIX + "model")
        if self.model not in _MODELS:
            metadata.refuse(f"the tokenizer {self.model!r} is not supported. These are: {', '.join(_MODELS)}")
        self.tokens: list[str] = self.array("tokens", str)
        has_types = metadata.get(PREFIX + "token_type") is not None
        self.types: list[int] = (
            self.per_token("token_type", int) if has_types else [TokenType.NORMAL] * len(self.tokens)
        )
        """Values of `TokenType`."""
        if unknown := set(self.types) - set(TokenType):
            metadata.refuse(f"{PREFIX}token_type holds {min(unknown)}, which is not a type of token")

    def array(self, key: str, *kinds: type) -> list[Any]:
        items = self.metadata.items(PREFIX + key)
        if not items:
            self.metadata.refuse(f"{PREFIX}{key} is missing")
        if type(items[0]) not in kinds:  # the items of a GGUF array are all of one type
            self.metadata.refuse(f"{PREFIX}{key} must hold items of type {kinds[0].__name__}, not {describe(items[0])}")
        return items

    def per_token(self, key: str, *kinds: type) -> list[Any]:
        items = self.array(key, *kinds)
        if len(items) != len(self.tokens):
            self.metadata.refuse(f"{PREFIX}{key} has {len(items)} items, and there are {len(self.tokens)} tokens")
        return items

    def flag(self, key: str, default: bool) -> bool:
        return self.metadata.flag(PREFIX + key, default)

    def id_for(self, role: str) -> int | None:
        """Of the token that the file names as "bos", "eot" or the like."""
        key = f"{PREFIX}{role}_token_id"
        token_id = self.metadata.get(key, _SENTENCEPIECE_IDS.get(role) if self.model == "llama" else None)
        if token_id in (None, -1, 2**32 - 1):  # old converters wrote -1 for none
            return None
        if type(token_id) is not int or not 0 <= token_id < len(self.tokens):
            if role not in ("bos", "eos"):  # configs often have a stale one, and nothing hangs on it
                return None
            self.metadata.refuse(f"{key} must be an id below {len(self.tokens)}, not {describe(token_id)}")
        return token_id

    def is_padding(self, token_id: int) -> bool:
        """Whether it only fills a row of the embedding that had no token. Converters have given these any type."""
        return self.tokens[token_id] in ("", f"[PAD{token_id}]")

    def templates(self) -> dict[str, str]:
        """The chat templates by name."""
        key = "tokenizer.chat_template"
        named = {each.removeprefix(f"{key}."): each for each in self.metadata.values if each.startswith(f"{key}.")}
        keys = named | ({"default": key} if key in self.metadata.values else {})
        templates = {name: self.metadata.text(each) for name, each in sorted(keys.items())}
        for name, source in templates.items():
            if not is_unicode(source):
                self.metadata.refuse(f"the chat template {name!r} is not valid UTF-8")
        return {name: source for name, source in templates.items() if source}


def is_unicode(text: str) -> bool:
    """The container reads bytes that are not UTF-8 as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
