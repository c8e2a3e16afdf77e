"""Finds the checkpoint that a user's name for a model means."""

import glob
import os
from pathlib import Path

from ..errors import ArgumentError, ModelError
from . import hub
from .checkpoint import Checkpoint
from .folder import LAYOUTS, FolderCheckpoint
from .gguf import names


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """`model` is a GGUF file, or a folder or hub id. After either of those, ":" and a tag choose a GGUF file in it."""
    name = os.fspath(model)
    place, colon, tag = name.rpartition(":")
    if not (colon and tag) or _exists(name) or not (_exists(place) or hub.is_id(place)):
        place, tag = name, ""
    if not _exists(place):
        return _open_on_hub(name, place, tag, revision)
    path = Path(os.path.expanduser(place))
    if revision is not None:
        raise ArgumentError(f"revision applies to hub models, and {place} is a {'folder' if path.is_dir() else 'file'}")
    if path.is_dir():
        files = os.listdir(path) if not tag else [each.relative_to(path).as_posix() for each in path.rglob("*")]
        chosen = _choose_gguf(place, files, tag)
        return _open_gguf(name, path / chosen) if chosen else FolderCheckpoint(name)
    if tag:
        raise ModelError(f"{place} is a file, so it takes no tag")
    if path.suffix in (".json", ".safetensors", ".bin") and path.with_name("config.json").exists():
        raise ModelError(f"{name} is a file. Give the folder that holds config.json and the weights")
    return _open_gguf(name, path)  # whatever it is called: Ollama names its files by their digests


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _open_on_hub(name: str, repo_id: str, tag: str, revision: str | None) -> Checkpoint:
    if names.is_gguf(repo_id) and (repo_id.count("/") != 1 or _exists(os.path.dirname(repo_id) or "/")):
        raise ModelError(f"cannot load {name!r}: there is no such file. One on the hub is 'owner/repo:file.gguf'")
    if not (chosen := _choose_gguf(repo_id, hub.list_files(repo_id, revision), tag)):
        return FolderCheckpoint(name, revision)
    splits = [glob.escape(split) for split in names.split_names(chosen)]
    return _open_gguf(name, hub.open_cached_or_download(repo_id, revision, splits) / chosen)


def _choose_gguf(place: str, files: list[str], tag: str) -> str | None:
    """Without a tag, weights in transformers' form go first."""
    models = names.model_files(files)
    if not tag and (not models or ("config.json" in files and any(layout in files for layout in LAYOUTS))):
        return None
    return names.choose(place, models, tag or None)


def _open_gguf(name: str, path: Path) -> Checkpoint:
    from .gguf.checkpoint import GgufCheckpoint  # the gguf package is slow to import

    return GgufCheckpoint(name, path)
