"""Everything that a checkpoint holds."""

import functools
import hashlib
import os
from typing import Any

from ..backends.interface import Backend
from ..checkpoints.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.families import read_architecture
from ..models.weights import Weights
from ..text.chat import ChatTemplates
from ..text.tokenizer import Tokenizer


class Model:
    """It loads in stages, cheapest first, so that what is wrong shows early: the small files, `weights`, `load`."""

    decoder: Decoder

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self._checkpoint = checkpoint = Checkpoint(name, revision)
        self.name = checkpoint.name
        self.architecture = read_architecture(checkpoint.config)
        self.tokenizer = Tokenizer(checkpoint)
        self.chat_templates = ChatTemplates(checkpoint, self.tokenizer.named_tokens)
        self.end_ids = frozenset(token for token in self._end_ids() if 0 <= token < self.architecture.vocab_size)
        self._loaded: list[Any] = []

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights(self.architecture, self._checkpoint.open_tensors(), self.name)

    def load(self, backend: Backend) -> None:
        self.decoder, self._loaded = self.weights.load(backend)
        del self.weights  # closes the files

    def digest(self, backend: Backend) -> bytes:
        templates = sorted(self.chat_templates.sources.items())
        digest = hashlib.sha256(ascii((self.architecture, templates, sorted(self.end_ids))).encode())
        for part in (self.tokenizer.digest, *map(backend.digest, self._loaded)):
            digest.update(part)
        return digest.digest()

    def _end_ids(self) -> list[int]:
        """Those of the generation config, or failing that of the config, and the tokenizer's own."""
        config = self._checkpoint.read_json("generation_config.json")
        if config.get("eos_token_id") is None:
            config = self._checkpoint.config
        listed = config.get("eos_token_id", [])
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ids):
            config.refuse(f"eos_token_id must be an id or a list of ids, not {listed!r}")
        own = self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))
        return ids if own is None else [*ids, own]
