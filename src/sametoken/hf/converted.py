"""sametoken's copy of a transformers model, kept in step with it for as long as the model lives."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..backends.devices import create_backend
from ..config import EngineConfig
from ..engine.client import InlineClient
from ..engine.core import EngineCore
from ..engine.input_processor import InputProcessor
from ..engine.request import EngineRequest
from ..engine.request_output import RequestOutput
from ..errors import ModelError, SametokenError
from ..loader.config import Config
from ..loader.quantized import read_scheme
from ..models.families import build_model
from ..models.loaded_model import LoadedModel, encoder_tensor_names
from ..models.model import Model
from ..runtime.loaded_models import LoadedModels, backend_for
from ..runtime.loading import load_weights
from .edits import Blueprint
from .fallback import warn_once
from .modules import live_tensors

_MIN_CACHE_PAGES = 256

_converted: weakref.WeakKeyDictionary[Any, "ConvertedModel"] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


@dataclass(eq=False)
class ConvertedModel:
    model: Model
    config: EngineConfig
    blueprint: Blueprint
    settings: str = ""  # the torch model's config, as it was when `model` was last built from it
    loaded: LoadedModel | None = None
    checksums: dict[str, bytes] = field(default_factory=dict)
    version: int = 0  # counts changes of the weights
    idle_cores: dict[Any, tuple[EngineCore, int]] = field(default_factory=dict)  # the last one used, and its pages

    @functools.cached_property
    def vectors(self) -> set[str]:
        """The names of the weights that are vectors, which a torch model may keep as buffers."""
        return {name for weight in self.model.weights() if weight.is_vector for name in weight.part_names}


class Lease(NamedTuple):
    """An engine for one call. It steps on the caller's thread, so callbacks run where they would in transformers."""

    inputs: InputProcessor
    client: InlineClient
    core: EngineCore  # for requests that the drop-in steers
    has_fixed_drafts: bool

    def run(self, requests: list[EngineRequest]) -> list[RequestOutput]:
        return without_errors(self.client.run(requests))


def without_errors(results: list[RequestOutput]) -> list[RequestOutput]:
    """Raises the first row's error, since a tensor has no place for why a row ended."""
    for index, result in enumerate(results):
        if result.error:
            raise SametokenError(f"row {index}: {result.error}")
    return results


def device_of(model: Any) -> str:
    """That of its first weight, if it is an NVIDIA GPU that the engine can use. The results are the same on any."""
    if model.device.type != "cuda" or not torch.version.cuda:
        return "cpu"
    if cause := _refusal_of(str(model.device)):
        warn_once(model, "computes on the CPU, with the same results", cause)
        return "cpu"
    return str(model.device)


@functools.cache
def _refusal_of(device: str) -> SametokenError | None:
    try:
        create_backend(device).close()
    except SametokenError as error:
        return SametokenError(str(error))  # without the traceback, which would keep the caller's model alive
    return None


def convert(torch_model: Any, device: str, quantize: Any = None) -> ConvertedModel:
    """Converts the model, or those of its tensors that have changed since the last call."""
    name = type(torch_model).__name__
    values = {**torch_model.config.to_dict(), "architectures": None}
    known, settings = _converted.get(torch_model), repr(values)
    model = known.model if known and known.settings == settings else _build_model(Config(values, name))
    config = EngineConfig(name, device=device, quantize=quantize)
    with _lock:
        converted = _converted.pop(torch_model, None)  # it stays out if it is interrupted half updated
        if converted is None or (converted.model, converted.config) != (model, config):
            converted = ConvertedModel(model, config, Blueprint.of(torch_model))
        converted.settings = settings
        _synchronize(converted, torch_model, name)
        _converted[torch_model] = converted
    return converted


def _build_model(config: Config) -> Model:
    if read_scheme(config):  # transformers may round its activations too, which the engine would not
        config.refuse("quantization_config is not supported in a live model. Load its folder with sametoken.LLM")
    return build_model(config)


def _synchronize(converted: ConvertedModel, torch_model: Any, name: str) -> None:
    model, tensors = converted.model, live_tensors(torch_model, converted.blueprint, converted.model, converted.vectors)
    head = next(key for key in ("lm_head.weight", model.lm_head.weight.name) if key in tensors)
    embedding = next(key for key in tensors if model.own_name(key) == model.embed_tokens.weight.name)
    is_tied = tensors[head].checksum == tensors[embedding].checksum
    if is_tied:
        del tensors[head]
    encoder_names = (model.base_model_prefix + each for each in encoder_tensor_names(model))
    encoder_checksums = [tensors[key].checksum for key in encoder_names if key in tensors]
    by_own_name: dict[str | None, str] = {}
    for key in list(tensors):  # an encoder and a decoder may each list the embedding that they share
        first = by_own_name.setdefault(model.own_name(key), key)
        if first != key and tensors.pop(key).checksum != tensors[first].checksum:
            raise ModelError(f"{name} ties {key} to {first}, but they differ")
    changed = {key: live.stored for key, live in tensors.items() if converted.checksums.get(key) != live.checksum}
    # Matrices that are quantised together are replaced together.
    if (
        converted.loaded is None
        or tensors.keys() != converted.checksums.keys()
        or (changed and converted.config.quantize)
    ):
        converted.idle_cores.clear()
        stored, model = {key: live.stored for key, live in tensors.items()}, replace(model, tie_word_embeddings=is_tied)
        converted.loaded = LoadedModel(
            name, model, stored, converted.config.weight_bits, shares_encoder=not encoder_checksums
        )
        load_weights([converted.loaded], converted.config)
    elif changed:
        converted.loaded.update(changed, backend_for(converted.config))
    else:
        return
    converted.loaded.encoder_checksum = b"".join(encoder_checksums)
    converted.checksums = {key: live.checksum for key, live in tensors.items()}
    converted.version += 1


@contextlib.contextmanager
def lease_engine(models: LoadedModels, sources: list[ConvertedModel], num_pages: int) -> Iterator[Lease]:
    """The last call's core, with its prefix cache, if it still fits. One that an exception passed through is dropped.

    The first source is the target's. A core is lent to one call at a time, so calls may overlap or nest.
    """
    key = (models.config, tuple(models.drafts), tuple(source.version for source in sources))
    core, size = sources[0].idle_cores.pop(key, (None, 0))
    sources[0].idle_cores.clear()
    if core is None or size < num_pages:
        size = max(2 * num_pages, _MIN_CACHE_PAGES)
        core = models.build_core(size)
    model = models.target.model
    inputs = InputProcessor(model.vocab_size, model.num_positions, models.context_length, core.runner.cache.limits)
    with contextlib.closing(core.runner.backend):
        yield Lease(inputs, InlineClient(core), core, models.config.draft_tokens is not None)
    sources[0].idle_cores[key] = core, size
