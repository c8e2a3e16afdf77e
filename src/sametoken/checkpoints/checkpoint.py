"""A model's files, in a folder or on the hub."""

import os
from pathlib import Path

from ..checks import describe
from ..errors import ArgumentError, ModelError
from . import hub
from .config import Config
from .tensors import Tensors, open_safetensors

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
)


class Checkpoint:
    """Opening one fetches the small files only, so that a model is refused before its weights are downloaded."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise ArgumentError(f"a model is a hub id or a folder, not {describe(model)}")
        if revision is not None and not isinstance(revision, str):
            raise ArgumentError(f"revision must be a string, not {describe(revision)}")
        self.name = os.fspath(model)
        self.folder = Path(os.path.expanduser(self.name))
        self._is_on_hub = not os.path.isdir(self.folder)
        if os.path.isfile(self.folder):
            raise ModelError(f"{self.name} is a file. Give the folder that holds config.json and the weights")
        if self._is_on_hub:
            self.folder = hub.fetch(self.name, revision, _SMALL_FILES, _has_config_and_tokenizer)
        elif revision is not None:
            raise ArgumentError(f"revision applies to hub models, and {self.name} is a folder")
        if not (self.folder / "config.json").exists():
            raise ModelError(f"{self.name} has no config.json")
        self.config = self.read_json("config.json")

    def read_json(self, name: str) -> Config:
        return Config.read(self.folder / name)

    def open_tensors(self) -> Tensors:
        names = self._weight_files()
        if self._is_on_hub:
            commit = self.folder.name
            hub.fetch(self.name, commit, names, lambda folder: all((folder / name).exists() for name in names))
        if names == [_WEIGHTS] and not (self.folder / _WEIGHTS).exists():
            raise ModelError(f"{self.name} has neither {_WEIGHTS} nor {_INDEX}")
        return open_safetensors(self.folder / name for name in names)

    def _weight_files(self) -> list[str]:
        if (self.folder / _WEIGHTS).exists() or not (self.folder / _INDEX).exists():
            return [_WEIGHTS]
        shards = self.read_json(_INDEX).section("weight_map")
        names = sorted({shards.text(tensor) for tensor in shards.values})
        for name in names:
            if Path(name).name != name:
                shards.refuse(f"the shard {name!r} is not a file in the model's folder")
        return names


def _has_config_and_tokenizer(folder: Path) -> bool:
    return (folder / "config.json").exists() and (folder / "tokenizer.json").exists()
