"""Loads a model and its drafts. The cheapest checks come first, so that a fault shows before a long download."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from .. import checks, machine
from ..checkpoints.checkpoint import Checkpoint
from ..errors import ArgumentError, ModelError, ResourceError
from ..models.families import read_architecture
from ..models.network import Network
from ..text.tokenizer import Tokenizer
from .language import Language
from .options import QUANTIZED_BITS, Options
from .setup import Draft, Setup, new_backend

Source: TypeAlias = str | os.PathLike[str]

_DRAFT_BITS = 4


def load(model: Source, draft: Any, revision: str | None, options: Options) -> tuple[Setup, Language]:
    checkpoint = Checkpoint(model, revision)
    architecture = read_architecture(checkpoint.config)
    if (options.max_model_len or 0) > (limit := architecture.num_positions):
        raise ArgumentError(f"max_model_len is {options.max_model_len}, but {checkpoint.name} has {limit} positions")
    language = Language(checkpoint, architecture.vocab_size)
    sources = _draft_sources(draft)
    drafts = [_open_draft(source, checkpoint.name, language.tokenizer) for source in sources if source != "self"]
    tensors, own_copy = checkpoint.open_tensors(), None
    if "self" in sources:
        if options.quantize == "int4":
            raise ArgumentError("draft='self' is a 4-bit copy, which is no faster than a target with quantize='int4'")
        own_copy = Network(f"the 4-bit copy of {checkpoint.name}", architecture, tensors, _DRAFT_BITS)
        drafts.insert(sources.index("self"), own_copy)
    if any(isinstance(each, Network) for each in drafts) and options.draft_tokens is None:
        drafts.append("lookup")  # it is free, and the controller uses it only where it is the better guess
    target = Network(checkpoint.name, architecture, tensors, QUANTIZED_BITS.get(options.quantize or ""))
    setup = Setup(target, drafts, options, own_copy)
    load_networks(setup.networks, options)
    return setup, language


def load_networks(networks: Sequence[Network], options: Options) -> None:
    needed, available = sum(network.num_bytes for network in networks), machine.available_bytes()
    if needed > available:
        raise ResourceError(
            f"the weights of {' and '.join(network.name for network in networks)} need {machine.format_bytes(needed)}"
            f" of memory, and {machine.format_bytes(available)} is available"
        )
    backend = new_backend(options)
    for network in networks:
        network.load(backend)
    backend.close()


def _draft_sources(draft: Any) -> list[Any]:
    if draft is None:
        return []
    sources = draft if isinstance(draft, list | tuple) else [draft]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        raise ArgumentError(f"draft must be None, a name, a folder or a list of these, not {checks.describe(draft)}")
    return list(sources)


def _open_draft(source: Any, target_name: str, target_tokenizer: Tokenizer) -> Draft:
    if source in ("auto", "lookup"):
        return "lookup"
    checkpoint = Checkpoint(source)
    architecture = read_architecture(checkpoint.config)
    if conflict := target_tokenizer.first_conflict(Tokenizer(checkpoint)):
        token_id, ours, theirs = conflict
        raise ModelError(
            f"{checkpoint.name} cannot draft for {target_name}, because their tokenizers differ:"
            f" token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
        )
    return Network(checkpoint.name, architecture, checkpoint.open_tensors(), _DRAFT_BITS)
