"""A LoRA adapter as PEFT saves it, over the checkpoint that it was trained on."""

from ..errors import ModelError
from . import hub
from .checkpoint import Checkpoint
from .config import Config
from .tensors import Tensors, open_safetensors
from .torch_files import open_torch_file

CONFIG = "adapter_config.json"
WEIGHTS = {"adapter_model.safetensors": open_safetensors, "adapter_model.bin": open_torch_file}
_GENERATION_CONFIG = "generation_config.json"


class AdapterCheckpoint(Checkpoint):
    """Its tensors are the base's. Its tokenizer and chat template are the adapter's, if that was saved with some."""

    def __init__(self, own: Checkpoint, base: Checkpoint) -> None:
        if not base.config.values:
            raise ModelError("it is an adapter too")
        self.name, self.commit, self.config = own.name, own.commit, base.config
        self.adapter_config, self._own, self._base = own.read_json(CONFIG), own, base
        self._text = own if (own.location / "tokenizer.json").exists() else base
        self.location = self._text.location

    def read_json(self, name: str) -> Config:
        if name == _GENERATION_CONFIG:
            return self._generation_config()
        return (self._base if name == "config.json" else self._text).read_json(name)

    def tokenizer_definition(self) -> str | None:
        return self._text.tokenizer_definition()

    def open_tensors(self) -> Tensors:
        return self._base.open_tensors()

    def open_adapter(self) -> Tensors:
        for name, open_file in WEIGHTS.items():
            path = self._own.location / name
            if self.commit and not path.exists():
                hub.download(self.name, self.commit, [name])
            if path.exists():
                return open_file(path)
        raise ModelError(f"{self.name} has no weights: none of {', '.join(WEIGHTS)}")

    def _generation_config(self) -> Config:
        """The adapter's own replaces the base's, but for the special tokens that it does not name."""
        own, base = self._own.read_json(_GENERATION_CONFIG), self._base.read_json(_GENERATION_CONFIG)
        if not own.values:
            return base
        return own.with_defaults(**{key: value for key, value in base.values.items() if key.endswith("_token_id")})
