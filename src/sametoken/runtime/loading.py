"""Loads a model and its drafts. The cheapest checks come first, so that a fault shows before a long download."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..backends.devices import create_backend
from ..config import EngineConfig, Location
from ..engine import self_check
from ..errors import ArgumentError, ModelError, ResourceError
from ..loader.adapter import open_base
from ..loader.checkpoint import Checkpoint
from ..loader.config import Config
from ..loader.locate import open_checkpoint
from ..loader.tensors import Tensors
from ..models import lora
from ..models.families import build_model, build_mtp
from ..models.loaded_head import MTP_PREFIX, LoadedHead
from ..models.loaded_model import LoadedModel, have_same_encoder
from ..models.model import Model
from ..text.chat import template_from
from ..text.processor import TextProcessor
from ..text.tokenizer import Tokenizer
from ..utils.machine import format_bytes
from .cache_size import least_bytes
from .loaded_models import DraftSource, LoadedModels, backend_for

BUILT_IN_DRAFTS = ("auto", "lookup", "mtp", "self")
_SELF_DRAFT_BITS = 4
_WITHOUT_ADAPTER = "To run the weights as they are, pass embedded_adapter=False"

_log = logging.getLogger("sametoken")


def load_models(
    config: EngineConfig,
    check_model: Callable[[str, Model], None],
    control_tokens: Sequence[str] = (),
    check_use: Callable[[Model, TextProcessor], None] | None = None,
) -> tuple[LoadedModels, TextProcessor]:
    """`check_model` refuses a model of the wrong kind. Drafts must agree with it on `control_tokens`."""
    backend_for(config).close()  # only to find a missing GPU or extra before any download
    verbatim = config.tokenizer_mode == "verbatim"
    checkpoint = open_checkpoint(
        config.model, config.revision, embedded_adapter=config.embedded_adapter, verbatim=verbatim
    )
    _check_adapter(checkpoint)
    if config.kv_dtype == "auto":
        config = replace(config, kv_dtype=checkpoint.default_kv_dtype)
    model = build_model(checkpoint.config)
    check_model(checkpoint.name, model)
    _check_kernels(checkpoint.name, model, config)
    _check_unquantized(checkpoint, config, is_target=True)
    if (config.max_model_len or 0) > (limit := model.max_position_embeddings):
        raise ArgumentError(f"max_model_len is {config.max_model_len}, but {checkpoint.name} has {limit} positions")
    template = None if config.chat_template is None else template_from(config.chat_template)
    if template is not None and model.modality == "audio":
        raise ArgumentError(f"chat_template is for text models, and {checkpoint.name} is a speech model")
    config = replace(config, chat_template=template)  # another machine need not have the file
    text = TextProcessor(checkpoint, model.vocab_size, config.tokenizer_mode, template)
    if check_use:
        check_use(model, text)
    if model.text_encoder:
        text.decoder_tokens  # noqa: B018 (a fault in them shows now)
    if "self" in config.drafts and config.is_on_gpu:
        raise ArgumentError(f"draft='self' is a quantised copy, which device={config.device!r} does not have")
    if "self" in config.drafts and config.quantize == "int4":
        raise ArgumentError("draft='self' is a 4-bit copy, which is no faster than a target with quantize='int4'")
    mtp = build_mtp(checkpoint.config)
    draft_checkpoints = {each: open_checkpoint(each) for each in config.drafts if each not in BUILT_IN_DRAFTS}
    if "mtp" in config.drafts and not mtp:
        raise ModelError(f"draft='mtp' needs a multi-token-prediction layer, and {model.model_type} models have none")
    for each in draft_checkpoints.values():
        _check_adapter(each)
        _check_kernels(each.name, draft := build_model(each.config), config)
        _check_unquantized(each, config, is_target=False)
        reason = input_mismatch(draft, model)
        if reason := reason or _token_mismatch(Tokenizer(each), text.tokenizer, control_tokens):
            raise ModelError(f"{each.name} cannot draft for {checkpoint.name}, because {reason}")

    tensors, own_drafts = _tensors_of(checkpoint, model), dict[Location, LoadedModel]()
    target = LoadedModel(checkpoint.name, model, tensors, config.weight_bits)
    draft_models: dict[Location, DraftSource] = {
        name: _draft_model(each, target, config) for name, each in draft_checkpoints.items()
    }
    if "self" in config.drafts:
        name = f"the 4-bit copy of {checkpoint.name}"
        own_drafts["self"] = LoadedModel(name, model, tensors, _SELF_DRAFT_BITS, shares_encoder=True)
    if mtp and (head := _mtp_head(mtp, tensors, target, config)):
        own_drafts["mtp"] = head
    draft_models |= own_drafts
    names = [each for name in config.drafts for each in (("lookup", "mtp") if name == "auto" else (name,))]
    drafts = [draft_models.get(name, "lookup") for name in names]
    if draft_models and config.draft_tokens is None:
        drafts.append("lookup")  # it is free, and the controller uses it only where it does better
    models = LoadedModels(target, list(dict.fromkeys(drafts)), config, list(own_drafts.values()), checkpoint=checkpoint)
    load_weights(models.all, config)
    return models, text


def input_mismatch(draft: Model, target: Model) -> str | None:
    """Why one model cannot read the other's input, if it cannot."""
    ours, theirs = target.input_description, draft.input_description
    return None if ours == theirs else f"it reads {theirs}, and the target reads {ours}"


def load_weights(models: Sequence[LoadedModel], config: EngineConfig) -> None:
    """The first is the target. A draft needs no self-check, since it cannot change an output."""
    for each in models:
        _check_kernels(each.name, each.model, config)
    with contextlib.closing(backend_for(config)) as backend:
        needed = sum(min(each.num_bytes, each.num_values * backend.max_weight_bytes) for each in models)
        states = least_bytes(models, backend)
        needed += max(states, 0 if config.is_on_gpu else max(each.peak_bytes - each.num_bytes for each in models))
        if needed > (available := backend.available_bytes()):
            advice = ". draft='lookup' needs no weights" if len(models) > 1 else ""
            raise ResourceError(
                f"the weights{' and states' if states else ''} of {' and '.join(each.name for each in models)}"
                f" need {format_bytes(needed)}"
                f" of {backend.memory_name}, and {format_bytes(available)} is available{advice}"
            )
        for each in models:
            each.load(backend)
        if config.is_on_gpu:
            with contextlib.closing(create_backend("cpu")) as reference:
                self_check.check(models[0], backend, reference)


def _check_adapter(checkpoint: Checkpoint) -> None:
    try:
        if checkpoint.adapter_config:
            lora.check_stored_adapter(checkpoint.adapter_config)
    except ModelError as error:
        raise ModelError(f"{error}. {_WITHOUT_ADAPTER}" if checkpoint.may_be_merged else str(error)) from None


def _tensors_of(checkpoint: Checkpoint, model: Model) -> Tensors:
    if not (config := checkpoint.adapter_config):
        return checkpoint.open_tensors()
    adapter, tensors = checkpoint.open_adapter(), checkpoint.open_tensors()
    if checkpoint.may_be_merged and _holds_adapter(checkpoint, model, tensors, adapter, config):
        _log.info("sametoken: the weights of %s hold its adapter already", checkpoint.name)
        checkpoint.adapter_config = None  # they are no base for that adapter's next steps
        return tensors
    return lora.over_base(model, tensors, adapter, config)


def _holds_adapter(checkpoint: Checkpoint, model: Model, tensors: Tensors, adapter: Tensors, config: Config) -> bool:
    """Whether the weights that an adapter lies beside are the merged ones, and not its base's."""
    unknown = f"cannot tell whether the weights of {checkpoint.name} hold the adapter that lies beside them"
    advice = f"If they do not, set base_model_name_or_path to {checkpoint.name}. {_WITHOUT_ADAPTER}"

    def base_tensors() -> Tensors:
        try:
            return open_base(checkpoint, config).open_tensors()
        except ModelError as error:
            raise ModelError(f"{unknown}, without its base ({error}). {advice}") from None

    if (verdict := lora.is_merged_into(model, tensors, adapter, config, base_tensors)) is None:
        raise ModelError(f"{unknown}, since they differ from its base in other ways too. {advice}")
    return verdict


def _check_kernels(name: str, model: Model, config: EngineConfig) -> None:
    with contextlib.closing(backend_for(config)) as backend:
        if missing := backend.lacks(model.graph):
            raise ModelError(f"{name} has {', '.join(missing)}, for which device={config.device!r} has no kernel")


def _check_unquantized(checkpoint: Checkpoint, config: EngineConfig, *, is_target: bool) -> None:
    """Where the options need it to be."""
    if not checkpoint.quantized_types:
        return
    described = f"{checkpoint.name} is already quantised ({', '.join(checkpoint.quantized_types)})"
    if config.is_on_gpu:
        raise ModelError(f"{described}, which device={config.device!r} has no kernel for. Use an F16 or BF16 file")
    if is_target and config.quantize:
        raise ArgumentError(f"{described}, and quantize={config.quantize!r} would round it twice. Leave that out")
    if is_target and "self" in config.drafts:
        raise ArgumentError(f"{described}, so draft='self' has no copy to make. A smaller file can be the draft")


def _mtp_head(model: Model, tensors: Tensors, target: LoadedModel, config: EngineConfig) -> LoadedHead | None:
    """Fine-tuning often drops the layer, or leaves it in another shape. That stops only those who asked for it."""
    is_wanted, is_stored = "mtp" in config.drafts, any(name.startswith(MTP_PREFIX) for name in tensors)
    if is_wanted and not is_stored:
        raise ModelError(f"draft='mtp' needs the tensors {MTP_PREFIX}*, and {target.name} has none")
    try:
        is_used = is_wanted or (is_stored and "auto" in config.drafts)
        return LoadedHead(model, tensors, target, model.draft_bits) if is_used else None
    except ModelError as error:
        if is_wanted:
            raise
        _log.warning("sametoken: drafting by lookup alone, because %s", error)
        return None


def _token_mismatch(draft: Tokenizer, target: Tokenizer, control_tokens: Sequence[str]) -> str | None:
    if conflict := target.first_conflict(draft):
        token_id, ours, theirs = conflict
        return f"their tokenizers differ: token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
    for token in control_tokens:
        if (their_id := draft.id_of(token)) != (our_id := target.id_of(token)):
            return f"their vocabularies differ: {token} is {their_id} in the draft and {our_id} in the target"
    return None


def _draft_model(checkpoint: Checkpoint, target: LoadedModel, config: EngineConfig) -> LoadedModel:
    model = build_model(checkpoint.config)
    tensors = _tensors_of(checkpoint, model)
    bits = None if config.is_on_gpu else model.draft_bits
    draft = LoadedModel(checkpoint.name, model, tensors, bits)
    if have_same_encoder(draft, target):
        return LoadedModel(checkpoint.name, model, tensors, bits, shares_encoder=True)
    return draft
