"""Loads a model and its drafts. The cheapest checks come first, so that a fault shows before a long download."""

import contextlib
from collections.abc import Callable, Sequence

from ...backends.devices import create_backend
from ...config import EngineConfig, Location
from ...engine import self_check
from ...errors import ArgumentError, ModelError, ResourceError
from ...loader.checkpoint import Checkpoint
from ...models.families import build_model
from ...models.loaded_model import LoadedModel, have_same_encoder
from ...models.model import Model
from ...text.processor import TextProcessor
from ...text.tokenizer import Tokenizer
from ...utils.machine import format_bytes
from .loaded_models import DraftSource, LoadedModels, backend_for

BUILT_IN_DRAFTS = ("auto", "lookup", "self")
_SELF_DRAFT_BITS = 4


def load_models(
    config: EngineConfig, check_model: Callable[[str, Model], None], control_tokens: Sequence[str] = ()
) -> tuple[LoadedModels, TextProcessor]:
    """`check_model` refuses a model of the wrong kind. Drafts must agree with it on `control_tokens`."""
    backend_for(config).close()  # only to find a missing GPU or extra before any download
    checkpoint = Checkpoint(config.model, config.revision)
    model = build_model(checkpoint.config)
    check_model(checkpoint.name, model)
    if (config.max_model_len or 0) > (limit := model.max_position_embeddings):
        raise ArgumentError(f"max_model_len is {config.max_model_len}, but {checkpoint.name} has {limit} positions")
    text = TextProcessor(checkpoint, model.vocab_size, config.tokenizer_mode)
    if "self" in config.drafts and config.is_on_gpu:
        raise ArgumentError(f"draft='self' is a quantised copy, which device={config.device!r} does not have")
    if "self" in config.drafts and config.quantize == "int4":
        raise ArgumentError("draft='self' is a 4-bit copy, which is no faster than a target with quantize='int4'")
    draft_checkpoints = {each: Checkpoint(each) for each in config.drafts if each not in BUILT_IN_DRAFTS}
    for each in draft_checkpoints.values():
        reason = input_mismatch(build_model(each.config), model)
        if reason := reason or _token_mismatch(Tokenizer(each), text.tokenizer, control_tokens):
            raise ModelError(f"{each.name} cannot draft for {checkpoint.name}, because {reason}")

    tensors, self_draft = checkpoint.open_tensors(), None
    target = LoadedModel(checkpoint.name, model, tensors, config.weight_bits)
    draft_models: dict[Location, DraftSource] = {
        name: _draft_model(each, target, config) for name, each in draft_checkpoints.items()
    }
    if "self" in config.drafts:
        name = f"the 4-bit copy of {checkpoint.name}"
        self_draft = draft_models["self"] = LoadedModel(name, model, tensors, _SELF_DRAFT_BITS, shares_encoder=True)
    drafts = [draft_models.get(name, "lookup") for name in config.drafts]
    if draft_models and config.draft_tokens is None:
        drafts.append("lookup")  # it is free, and the controller uses it only where it does better
    models = LoadedModels(target, list(dict.fromkeys(drafts)), config, self_draft)
    load_weights(models.all, config)
    return models, text


def input_mismatch(draft: Model, target: Model) -> str | None:
    """Why one model cannot read the other's input, if it cannot."""
    ours, theirs = (each.encoder.input_description if each.encoder else "text alone" for each in (target, draft))
    return None if ours == theirs else f"it reads {theirs}, and the target reads {ours}"


def load_weights(models: Sequence[LoadedModel], config: EngineConfig) -> None:
    """The first is the target. A draft needs no self-check, since it cannot change an output."""
    with contextlib.closing(backend_for(config)) as backend:
        needed = sum(min(each.num_bytes, each.num_values * backend.max_weight_bytes) for each in models)
        if needed > (available := backend.available_bytes()):
            raise ResourceError(
                f"the weights of {' and '.join(each.name for each in models)} need {format_bytes(needed)}"
                f" of {backend.memory_name}, and {format_bytes(available)} is available"
            )
        for each in models:
            each.load(backend)
        if config.is_on_gpu:
            with contextlib.closing(create_backend("cpu")) as reference:
                self_check.check(models[0], backend, reference)


def _token_mismatch(draft: Tokenizer, target: Tokenizer, control_tokens: Sequence[str]) -> str | None:
    if conflict := target.first_conflict(draft):
        token_id, ours, theirs = conflict
        return f"their tokenizers differ: token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
    for token in control_tokens:
        if (their_id := draft.id_of(token)) != (our_id := target.id_of(token)):
            return f"their vocabularies differ: {token} is {their_id} in the draft and {our_id} in the target"
    return None


def _draft_model(checkpoint: Checkpoint, target: LoadedModel, config: EngineConfig) -> LoadedModel:
    model, tensors = build_model(checkpoint.config), checkpoint.open_tensors()
    bits = None if config.is_on_gpu else model.draft_bits
    draft = LoadedModel(checkpoint.name, model, tensors, bits)
    if have_same_encoder(draft, target):
        return LoadedModel(checkpoint.name, model, tensors, bits, shares_encoder=True)
    return draft
