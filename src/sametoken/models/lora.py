"""Reads tensors that have PEFT's names, and merges LoRA's into the weights that they adapt."""

import functools
import math
import re
from collections.abc import Callable
from typing import TypeAlias

from ..errors import ModelError
from ..loader.config import Config
from ..loader.tensors import FLOAT_TYPES, StoredTensor, Tensors
from .lora_update import Update, is_merged, is_merged_at_any_scale, is_merged_without_base
from .model import Model

_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.(?P<adapter>[^.]+))??(\.weight)?"
)
_WRAPPER = re.compile(r"\.base_layer(?=\.)|\.modules_to_save\.[^.]+(?=\.)")
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "target_parameters",
    "trainable_token_indices",
)
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # values of `init_lora_weights`
_GENERATING_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
_OTHER_HEAD = re.compile(r"For(\w*Classification|QuestionAnswering|MultipleChoice)$")
_WITHOUT_FACTORS = "call merge_adapter() and leave out the lora_ tensors"

_Factors: TypeAlias = dict[str, dict[str, StoredTensor]]
"""By module, and then by side: "A" and "B", or "embedding_A" and "embedding_B"."""


def check_adapter(config: Config) -> None:
    if (task := config.get("task_type")) not in _GENERATING_TASKS:
        config.refuse(f"the adapter has the task_type {getattr(task, 'value', task)}, which does not generate text")
    if _OTHER_HEAD.search(trained := config.section("auto_mapping").text("base_model_class", "")):
        config.refuse(f"the adapter was trained on a {trained}, which does not generate text")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        config.refuse(f"the adapter is of the type {kind}, and only LORA is supported. Merge it first")
    for name in filter(config.get, _VARIANTS):
        config.refuse(f"the adapter uses {name}, which is not supported. Merge it first")


def check_stored_adapter(config: Config) -> None:
    check_adapter(config)
    if (method := config.get("init_lora_weights")) not in _KEEP_THE_BASE:
        config.refuse(
            f"init_lora_weights={method!r} changed the base model too, which is not supported. Merge it first"
        )


def merged(
    model: Model, given: Tensors, config: Config | None, open_base: Callable[[], Tensors], whole_stacks: bool = False
) -> Tensors:
    """The tensors with transformers' names. A weight that is adapted and not given comes from the base.

    One that is given may hold the adapter already. With `whole_stacks`, the weights that are stacked with an adapted
    one come from the base too.
    """
    plain, factors = _split(given)
    if not factors:
        return plain
    if config is not None:
        check_adapter(config)
    tensors, base = _by_own_name(model, plain), functools.cache(lambda: _with_tied(model, open_base()))
    updates = _updates(model, tensors, factors, config)
    if config is None:
        if is_merged_at_any_scale(updates, _or_empty(base)):
            return plain
        raise ModelError(f"LoRA's tensors do not hold their scale. Give adapter_config too, or {_WITHOUT_FACTORS}")
    changes_base = config.get("init_lora_weights") not in _KEEP_THE_BASE
    holds_adapter = bool(updates) and is_merged(updates, _or_empty(base), changes_base=changes_base)
    if holds_adapter is None:
        raise ModelError(
            "the weights that come with LoRA's tensors are not the checkpoint's, so it cannot be told whether they hold"
            f" the adapter already. Load the model from the adapter's own base, or {_WITHOUT_FACTORS}"
        )
    if holds_adapter:
        factors = {module: each for module, each in factors.items() if _target(model, module) not in updates}
    return _apply(model, plain, factors, config, base, whole_stacks)


def over_base(model: Model, base: Tensors, adapter: Tensors, config: Config) -> Tensors:
    """All the tensors of a model with its adapter."""
    plain, factors = _split(adapter)
    if not plain and not factors:
        config.refuse("the adapter's file holds no tensors")
    changed = _apply(model, plain, factors, config, lambda: _with_tied(model, base)) if factors else plain
    return _by_own_name(model, base) | _by_own_name(model, changed)


def is_merged_into(
    model: Model, weights: Tensors, adapter: Tensors, config: Config, open_base: Callable[[], Tensors]
) -> bool | None:
    """Whether stored weights hold the adapter that lies beside them. The base is opened only if they do not show it."""
    updates = _updates(model, _with_tied(model, weights), _split(adapter)[1], config)
    verdict = is_merged_without_base(updates)
    return is_merged(updates, _with_tied(model, open_base())) if verdict is None else verdict


def _split(given: Tensors) -> tuple[dict[str, StoredTensor], _Factors]:
    """The whole tensors, without PEFT's wrappers in their names, and LoRA's factors."""
    plain: dict[str, StoredTensor] = {}
    factors: _Factors = {}
    for name, tensor in given.items():
        name = name.removeprefix(_PREFIX)
        if (found := _FACTOR.fullmatch(name)) and found["adapter"] != "bias":
            sides = factors.setdefault(found["module"], {})
            if sides.setdefault((found["embedding"] or "") + found["side"], tensor) is not tensor:
                raise ModelError(f"{found['module']} has several adapters. Give the tensors of one")
        elif ".lora_" in name:
            raise ModelError(f"{name} is no part of plain LoRA, which alone is supported. Merge the adapter first")
        elif ".original_module." not in name:
            plain[_WRAPPER.sub("", name)] = tensor
    return plain, factors


def _apply(
    model: Model,
    plain: Tensors,
    factors: _Factors,
    config: Config,
    read_base: Callable[[], Tensors],
    whole_stacks: bool = False,
) -> Tensors:
    tensors = _by_own_name(model, plain)
    targets = {module: name for module in factors if (name := _target(model, module))}
    changed, tied = set(targets.values()), _tied_names(model)
    if changed - tensors.keys():
        check_stored_adapter(config)
    if not config.flag("ensure_weight_tying", False):  # PEFT trains a copy of one of the two, and leaves the other
        saved = tuple(f"{each}.weight" for each in config.items("modules_to_save"))
        changed |= {own for name in plain if name.endswith(saved) and (own := model.own_name(name)) in tied and own}
    groups = [tied, *(each.part_names for each in model.weights() if whole_stacks)]
    if missing := changed.union(*(names for names in groups if changed.intersection(names))) - tensors.keys():
        base = read_base()
        tensors |= {name: base[name] for name in missing & base.keys()}
    for module in (module for module, name in targets.items() if name not in tensors):
        raise ModelError(f"the adapter is for another model: this one has no {module}")
    return tensors | {name: update.applied() for name, update in _updates(model, tensors, factors, config).items()}


def _or_empty(read_base: Callable[[], Tensors]) -> Tensors:
    """Weights that are given whole do not need the checkpoint, whose files may be gone."""
    try:
        return read_base()
    except ModelError:
        return {}


def _target(model: Model, module: str) -> str | None:
    return model.own_name(f"{module}.weight")


def _tied_names(model: Model) -> list[str]:
    return [model.embed_tokens.weight.name, model.lm_head.weight.name] if model.tie_word_embeddings else []


def _by_own_name(model: Model, tensors: Tensors) -> dict[str, StoredTensor]:
    return {own: tensor for name, tensor in tensors.items() if (own := model.own_name(name)) is not None}


def _with_tied(model: Model, stored: Tensors) -> dict[str, StoredTensor]:
    """A checkpoint's tensors by the model's names, with both names of a tied weight."""
    tensors, tied = _by_own_name(model, stored), _tied_names(model)
    return {name: tensors[other] for name in tied for other in tied if other in tensors} | tensors


def _updates(model: Model, tensors: Tensors, factors: _Factors, config: Config | None) -> dict[str, Update]:
    """By the weight's name, for the adapted weights among `tensors`. Without a config, their scale is 1."""
    transposed = {name for weight in model.weights() if weight.transposed for name in weight.part_names}
    return {
        name: _update(module, tensors[name], sides, name in transposed, config)
        for module, sides in factors.items()
        if (name := _target(model, module)) and name in tensors
    }


def _update(
    module: str, weight: StoredTensor, sides: dict[str, StoredTensor], is_transposed: bool, config: Config | None
) -> Update:
    is_embedding = "embedding_A" in sides
    down, up = (sides.get("embedding_" * is_embedding + side) for side in "AB")
    if not down or not up:
        raise ModelError(f"{module} has only one of lora_A and lora_B")
    is_transposed |= is_embedding
    outputs, inputs = (*weight.shape[:: -1 if is_transposed else 1], 0)[:2]
    rank = (*down.shape, 0)[0]
    if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
        raise ModelError(
            f"the adapter is for another model: {module} is {weight.shape}, and gets {up.shape} x {down.shape}"
        )
    for each in (each for each in (weight, down, up) if each.type_name not in FLOAT_TYPES):
        raise ModelError(f"an adapter cannot be merged where {module} has a tensor of the type {each.type_name}")
    return Update(weight, up, down, _scale(module, rank, config) if config else 1, is_transposed)


def _scale(module: str, rank: int, config: Config) -> float:
    patterns = config.section("alpha_pattern")
    try:
        key = next((each for each in patterns.values if re.fullmatch(rf"(.*\.)?({each})", module)), None)
    except re.error as error:
        config.refuse(f"alpha_pattern has a key that is no regular expression: {error}")
    alpha = config.number("lora_alpha") if key is None else patterns.number(key)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)
