"""Loads a model and its drafts. The cheapest checks come first, so that a fault shows before a long download."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..backends.devices import is_code_cache_cold
from ..backends.interface import Backend
from ..config import EngineConfig
from ..engine import self_check
from ..errors import ArgumentError, ResourceError
from ..loader.adapter_base import BaseChoice
from ..loader.checkpoint import Checkpoint
from ..loader.hub import before_downloads
from ..loader.locate import open_checkpoint
from ..loader.tensors import Tensors
from ..models.loaded_model import LoadedModel
from ..models.model import Model
from ..speech.log_mel import LogMel
from ..text.chat import template_from
from ..text.processor import TextProcessor
from ..utils.machine import format_bytes
from .cache_size import least_bytes
from .checkpoints import already_quantized, model_of, note_adapter_digest, tensors_of
from .disk_cache import with_disk_cache
from .drafts import Drafts
from .loaded_models import LoadedModels, backend_for, reference_for
from .rehearsal import rehearse, rehearse_gguf
from .working_memory import working_bytes


def load_models(
    config: EngineConfig,
    check_model: Callable[[str, Model], None],
    control_tokens: Sequence[str] = (),
    check_use: Callable[[Model, TextProcessor], None] | None = None,
) -> tuple[LoadedModels, TextProcessor]:
    """`check_model` and `check_use` may refuse the model. Drafts must agree with it on `control_tokens`."""
    with before_downloads(functools.partial(rehearse_gguf, config=config)):
        checkpoint, model, config = open_model(config, check_model)
    start_compiling = functools.cache(functools.partial(rehearse, checkpoint, model, config))
    if is_code_cache_cold():
        start_compiling()
    text = open_text(checkpoint, model, config)
    if check_use:
        check_use(model, text)
    drafts = Drafts(checkpoint, model, config, text.tokenizer, control_tokens)

    with before_downloads(lambda _: start_compiling()):
        tensors = tensors_of(checkpoint, model)
    note_adapter_digest(checkpoint)
    models = with_disk_cache(find_weights(checkpoint, model, tensors, drafts, config), drafts.checkpoints)
    load_weights(models.all, config)
    return models, text


def open_model(
    config: EngineConfig, check_model: Callable[[str, Model], None]
) -> tuple[Checkpoint, Model, EngineConfig]:
    """Returns the options too, with those settled that the checkpoint decides. `inspect` shares this and the next."""
    backend_for(config).close()  # only to find a missing GPU or extra before any download
    verbatim = config.tokenizer_mode == "verbatim"
    base = BaseChoice(config.base_model, config.base_revision)
    checkpoint = open_checkpoint(
        config.model, config.revision, base=base, embedded_adapter=config.embedded_adapter, verbatim=verbatim
    )
    if config.kv_dtype == "auto":
        config = replace(config, kv_dtype=checkpoint.default_kv_dtype)
    model = model_of(checkpoint)
    check_model(checkpoint.name, model)
    if checkpoint.quantized_types and config.quantize:
        raise ArgumentError(
            f"{already_quantized(checkpoint)}, and quantize={config.quantize!r} would round it twice. Leave that out"
        )
    if (config.max_model_len or 0) > (limit := model.max_position_embeddings):
        raise ArgumentError(f"max_model_len is {config.max_model_len}, but {checkpoint.name} has {limit} positions")
    template = None if config.chat_template is None else template_from(config.chat_template)
    if template is not None and model.modality == "audio":
        raise ArgumentError(f"chat_template is for text models, and {checkpoint.name} is a speech model")
    return checkpoint, model, replace(config, chat_template=template)  # another machine need not have the file


def open_text(checkpoint: Checkpoint, model: Model, config: EngineConfig) -> TextProcessor:
    template = None if config.chat_template is None else str(config.chat_template)
    text = TextProcessor(checkpoint, model.vocab_size, config.tokenizer_mode, template)
    if model.text_encoder:
        text.decoder_tokens  # noqa: B018 (a fault in them shows now)
    return text


def find_weights(
    checkpoint: Checkpoint, model: Model, tensors: Tensors, drafts: Drafts, config: EngineConfig
) -> LoadedModels:
    """Checks the names, shapes and types of all tensors, and loads none."""
    target = LoadedModel(checkpoint.name, model, tensors, config.weight_bits)
    target.is_fingerprinted = True
    sources, own_drafts = drafts.load(target, tensors)
    return LoadedModels(target, sources, config, own_drafts, checkpoint=checkpoint)


def weight_bytes(models: Sequence[LoadedModel]) -> int:
    return sum(each.num_bytes for each in models)


def loading_bytes(models: Sequence[LoadedModel], config: EngineConfig, backend: Backend) -> int:
    """The most that the models take while they load, or as they run one sequence. A GPU's are packed on the host."""
    states = least_bytes(models, backend)
    if config.is_on_gpu:
        return weight_bytes(models) + states + working_bytes(models, config)
    return weight_bytes(models) + max(states, *(each.peak_bytes - each.num_bytes for each in models))


def check_memory(models: Sequence[LoadedModel], config: EngineConfig, backend: Backend) -> None:
    if (needed := loading_bytes(models, config, backend)) > (available := backend.available_bytes()):
        states = " and states" if least_bytes(models, backend) else " and activations" if config.is_on_gpu else ""
        advice = ". draft='lookup' needs no weights" if len(models) > 1 else ""
        raise ResourceError(
            f"the weights{states} of {' and '.join(each.name for each in models)} need {format_bytes(needed)}"
            f" of {backend.memory_name}, and {format_bytes(available)} is available{advice}"
        )


def load_weights(models: Sequence[LoadedModel], config: EngineConfig) -> None:
    """The first model is the target. A draft needs no self-check, since it cannot change an output."""
    with contextlib.closing(backend_for(config)) as backend:
        check_memory(models, config, backend)
        for each in models:
            each.load(backend)
        if config.is_on_gpu:
            encoder = models[0].model.encoder
            extractor = LogMel(*encoder.input_shape) if encoder and models[0].has_encoder else None
            with contextlib.closing(reference_for(config)) as reference:
                self_check.check(models[0], backend, reference, config.max_num_batched_tokens, extractor)
