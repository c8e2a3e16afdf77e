"""All of a checkpoint that deals in text: its tokenizer, chat templates, end tokens and grammars."""

import functools
import hashlib
from typing import Any

from ..loader.checkpoint import Checkpoint
from ..sampling.grammar import GrammarCompiler
from .chat import ChatTemplates
from .tokenizer import Tokenizer


class TextProcessor:
    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self.tokenizer, self._vocab_size = Tokenizer(checkpoint), vocab_size
        self.templates = ChatTemplates(checkpoint, self.tokenizer.named_tokens)
        self.generation_config = checkpoint.config.overridden(**checkpoint.read_json("generation_config.json").values)
        self.eos_token_ids = frozenset(
            token for token in self._listed_eos_token_ids(checkpoint) if 0 <= token < vocab_size
        )

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.templates.sources

    @functools.cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.tokenizer.definition(), self._vocab_size, self.eos_token_ids)

    def encode_chat(self, messages: Any, **options: Any) -> list[int]:
        """The template writes the special tokens, so the tokenizer adds none."""
        return self.tokenizer.encode(self.templates.render(messages, **options), add_special_tokens=False)

    def digest(self) -> bytes:
        described = ascii((sorted(self.templates.sources.items()), sorted(self.eos_token_ids)))
        return hashlib.sha256(described.encode() + self.tokenizer.digest).digest()

    def _listed_eos_token_ids(self, checkpoint: Checkpoint) -> list[int]:
        """Those of the generation config, or failing that of the config, and the tokenizer's own."""
        config = checkpoint.read_json("generation_config.json")
        if config.get("eos_token_id") is None:
            config = checkpoint.config
        listed = config.get("eos_token_id", [])
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ids):
            config.refuse(f"eos_token_id must be an id or a list of ids, not {listed!r}")
        own = self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))
        return ids if own is None else [*ids, own]
