"""A model's files, in a folder or on the hub."""

import logging
import os
from pathlib import Path

from ..errors import ArgumentError, ModelError
from . import hub
from .config import Config
from .tensors import Tensors, open_safetensors
from .torch_files import open_torch_file

_log = logging.getLogger("sametoken")

# In order of preference. Other files in the folder are never read as weights, whatever they are called.
_LAYOUTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *(name for name in _LAYOUTS if name.endswith(".json")),
)


class Checkpoint:
    """Opening one fetches the small files only, so that a model is refused before its weights are downloaded."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self._is_on_hub = not os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            raise ModelError(f"{self.name} is a file. Give the folder that holds config.json and the weights")
        if self._is_on_hub:
            self.folder = hub.open_cached_or_download(self.name, revision, _SMALL_FILES)
        elif revision is not None:
            raise ArgumentError(f"revision applies to hub models, and {self.name} is a folder")
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json")
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> Config:
        return Config.read(self.folder / name)

    def open_tensors(self) -> Tensors:
        if self._is_on_hub and not any(map(self._is_complete, _LAYOUTS)):
            self._download_weights()
        errors = []
        for layout in filter(lambda name: (self.folder / name).exists(), _LAYOUTS):
            try:
                tensors = self._open(layout)
            except ModelError as error:
                errors.append(error)
                continue
            if errors and not self._is_on_hub:
                _log.warning("sametoken: using %s, because %s", layout, errors[0])
            return tensors
        raise errors[0] if errors else ModelError(f"{self.name} has no weights: none of {', '.join(_LAYOUTS)}")

    def _open(self, layout: str) -> Tensors:
        """A shard may hold a stale copy of a tensor that the index assigns to another. The index decides."""
        open_file = open_safetensors if "safetensors" in layout else open_torch_file
        shards = {name: open_file(self.folder / name) for name in self._files_of(layout)}
        homes = self.read_json(layout).section("weight_map").values if layout.endswith(".json") else {}
        tensors = {}
        for shard, held in shards.items():
            for name, tensor in held.items():
                if name in homes and name not in shards[homes[name]]:
                    raise ModelError(f"{self.folder / layout} puts {name} in {homes[name]}, but it is in {shard}")
                if name in tensors and name not in homes:
                    raise ModelError(f"two shards hold {name}, and {self.folder / layout} does not say which counts")
                if homes.get(name, shard) == shard:
                    tensors[name] = tensor
        return tensors

    def _download_weights(self) -> None:
        for layout in _LAYOUTS:
            if not layout.endswith(".json") or (self.folder / layout).exists():
                hub.download(self.name, self.folder.name, self._files_of(layout))  # the folder is named for its commit
                if self._is_complete(layout):
                    return

    def _is_complete(self, layout: str) -> bool:
        return (self.folder / layout).exists() and all((self.folder / name).exists() for name in self._files_of(layout))

    def _files_of(self, layout: str) -> list[str]:
        if not layout.endswith(".json"):
            return [layout]
        shards = self.read_json(layout).section("weight_map")
        names = sorted({shards.text(tensor) for tensor in shards.values})
        for name in names:
            if Path(name).name != name:
                shards.refuse(f"the shard {name!r} is not a file in the model's folder")
        return names or shards.refuse("it lists no shards")
