"""sametoken's copy of a transformers model, kept in step with it for as long as the model lives."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..assembly.devices import new_backend
from ..assembly.loading import load_networks
from ..assembly.options import Options
from ..assembly.setup import Setup
from ..checkpoints.config import Config
from ..engine.engine import Engine
from ..models.architecture import Architecture
from ..models.families import read_architecture
from ..models.network import Network
from .modules import expected_types, live_tensors

_MIN_CACHE_PAGES = 256

_mirrors: weakref.WeakKeyDictionary[Any, "Mirror"] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@dataclass(eq=False)
class Mirror:
    architecture: Architecture
    options: Options
    types: dict[str, type]
    network: Network | None = None
    checksums: dict[str, bytes] = field(default_factory=dict)
    version: int = 0  # counts changes of the weights
    idle_engines: dict[Any, tuple[Engine, int]] = field(default_factory=dict)  # the last one used, and its pages


def device_of(model: Any) -> str:
    """That of its first weight, if it is an NVIDIA GPU."""
    return str(model.device) if model.device.type == "cuda" and torch.version.cuda else "cpu"


def mirror_of(model: Any, device: str) -> Mirror:
    """Converts the model, or those of its tensors that have changed since the last call."""
    name = type(model).__name__
    architecture = read_architecture(Config({**model.config.to_dict(), "architectures": None}, name))
    with _lock:
        mirror = _mirrors.pop(model, None)  # it stays out if it is interrupted half updated
        if mirror is None or (mirror.architecture, mirror.options.device) != (architecture, device):
            mirror = Mirror(architecture, Options(device=device), expected_types(model))
        _synchronize(mirror, model, name)
        _mirrors[model] = mirror
    return mirror


def _synchronize(mirror: Mirror, model: Any, name: str) -> None:
    tensors, names = live_tensors(model, mirror.types), mirror.architecture.names
    head = next(key for key in ("lm_head.weight", f"{names.head}.weight") if key in tensors)
    is_tied = tensors[head].checksum == tensors[f"{names.base}{names.tokens}.weight"].checksum
    if is_tied:
        del tensors[head]
    of_encoder = [live.checksum for key, live in tensors.items() if key.startswith(f"{names.base}encoder.")]
    changed = {key: live.stored for key, live in tensors.items() if mirror.checksums.get(key) != live.checksum}
    if mirror.network is None or tensors.keys() != mirror.checksums.keys():
        mirror.idle_engines.clear()
        stored = {key: live.stored for key, live in tensors.items()}
        mirror.network = Network(name, replace(mirror.architecture, tied=is_tied), stored, borrows=not of_encoder)
        load_networks([mirror.network], mirror.options)
    elif changed:
        mirror.network.update(changed, new_backend(mirror.options))
    else:
        return
    mirror.network.encoder_checksum = b"".join(of_encoder)
    mirror.checksums = {key: live.checksum for key, live in tensors.items()}
    mirror.version += 1


@contextlib.contextmanager
def borrow_engine(setup: Setup, mirrors: list[Mirror], num_pages: int) -> Iterator[Engine]:
    """The last call's engine, with its prefix cache, if it still fits. One that an exception passed through is dropped.

    The first mirror is the target's. An engine is lent to one call at a time, so calls may overlap or nest.
    """
    key = (setup.options, tuple(setup.drafts), tuple(mirror.version for mirror in mirrors))
    engine, size = mirrors[0].idle_engines.pop(key, (None, 0))
    mirrors[0].idle_engines.clear()
    if engine is None or size < num_pages:
        size = max(2 * num_pages, _MIN_CACHE_PAGES)
        engine = setup.build_engine(size)
    try:
        yield engine
    finally:
        engine.runner.backend.close()
    mirrors[0].idle_engines[key] = engine, size
