"""Keeps packed weights on disk, under a digest of their values, and maps them in place of loading them.

That digest takes a pass over every tensor. So a small entry holds it too, under the identity of the model's files.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from ..backends.interface import Backend, ExportingBackend
from ..config import EngineConfig
from ..loader.checkpoint import Checkpoint
from ..models.fingerprint import serialize
from ..models.loaded_model import LoadedModel
from ..utils import machine
from ..utils.disk_entry import Entry
from ..utils.disk_store import DiskStore
from .loaded_models import LoadedModels


def with_disk_cache(models: LoadedModels, checkpoints: Mapping[LoadedModel, Checkpoint]) -> LoadedModels:
    """For models that are not loaded yet. `checkpoints` has those of the drafts that have files of their own."""
    config = models.config
    if not config.disk_cache:
        return models
    assert models.checkpoint
    root = machine.cache_folder() if config.disk_cache is True else os.path.expanduser(config.disk_cache)
    store = DiskStore(Path(root), int(config.disk_cache_gb * 1e9))
    for each in models.all:
        each.is_fingerprinted = True
        each.weight_cache = DiskWeights(store, checkpoints.get(each, models.checkpoint), config)
    return replace(models, disk_store=store)


class DiskWeights:
    """A `WeightCache` for a model that is loaded from this checkpoint."""

    def __init__(self, store: DiskStore, checkpoint: Checkpoint, config: EngineConfig) -> None:
        self._store, self._checkpoint, self._num_threads = store, checkpoint, config.threads or machine.num_cores()
        self._is_on_gpu = config.is_on_gpu

    def load(self, model: LoadedModel, backend: Backend, load_tensors: Callable[[], None]) -> bytes:
        store, backend = self._store, cast(ExportingBackend, backend)
        files_key = self._files_key(model)
        known = store.read(files_key) if files_key else None
        if not (known and self._map(model, backend, digests := known.description)):
            load_tensors()
            digests = [each.hex() for each in model.weight_digests(backend, self._num_threads)]
            if not self._share(model, backend, digests):
                packed = backend.export_weights([model.weights[weight] for weight in model.own_weights])
                if store.write(_weights_key(model, backend, digests), packed):
                    self._share(model, backend, digests)
            if files_key and files_key == self._files_key(model):
                store.write(files_key, Entry([], digests))
        if files_key:
            store.keep(files_key)
        return _key("outputs", serialize(model.model).decode(), backend.export_format, model.packing(), digests)

    def _share(self, model: LoadedModel, backend: ExportingBackend, digests: list[str]) -> bool:
        """Whether the loaded weights are in the store. The CPU then maps them. A GPU would only get a second copy."""
        if self._is_on_gpu:
            return bool(self._store.map(_weights_key(model, backend, digests)))
        return self._map(model, backend, digests)

    def _map(self, model: LoadedModel, backend: ExportingBackend, digests: list[str]) -> bool:
        if entry := self._store.map(_weights_key(model, backend, digests)):
            model.use_mapped(backend.import_weights(entry), list(map(bytes.fromhex, digests)))
        return bool(entry)

    def _files_key(self, model: LoadedModel) -> bytes | None:
        """All that decides which values the model's weights get. None if the files cannot vouch for that."""
        checkpoint = self._checkpoint
        if not (files := [file.identity() for file in checkpoint.weight_files]) or None in files:
            return None
        configs = [each and each.values for each in (checkpoint.config, checkpoint.adapter_config)]
        return _key("files", files, configs, type(model).__name__, model.packing())


def _weights_key(model: LoadedModel, backend: ExportingBackend, digests: list[str]) -> bytes:
    return _key("weights", backend.export_format, backend.preferred_packing, model.packing(), digests)


def _key(*parts: object) -> bytes:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).digest()
