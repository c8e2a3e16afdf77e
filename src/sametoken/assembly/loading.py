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
from .options import Options
from .setup import Draft, Setup, new_backend

Source: TypeAlias = str | os.PathLike[str]


def load(model: Source, draft: Any, revision: str | None, options: Options) -> tuple[Setup, Language]:
    checkpoint = Checkpoint(model, revision)
    architecture = read_architecture(checkpoint.config)
    if (options.max_model_len or 0) > (limit := architecture.num_positions):
        raise ArgumentError(f"max_model_len is {options.max_model_len}, but {checkpoint.name} has {limit} positions")
    language = Language(checkpoint, architecture.vocab_size)
    drafts = [_open_draft(source, checkpoint.name, language.tokenizer) for source in _draft_sources(draft)]
    setup = Setup(Network(checkpoint.name, architecture, checkpoint.open_tensors()), drafts, options)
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
    return [draft] if isinstance(draft, str | os.PathLike) else checks.items("draft, if not a name or None,", draft)


def _open_draft(source: Any, target_name: str, target_tokenizer: Tokenizer) -> Draft:
    if source in ("auto", "lookup"):
        return "lookup"
    if source == "self":
        raise ArgumentError("draft='self' is not supported. Use 'lookup', or a smaller model with the same tokenizer")
    checkpoint = Checkpoint(source)
    architecture = read_architecture(checkpoint.config)
    if conflict := target_tokenizer.first_conflict(Tokenizer(checkpoint)):
        token_id, ours, theirs = conflict
        raise ModelError(
            f"{checkpoint.name} cannot draft for {target_name}, because their tokenizers differ:"
            f" token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
        )
    return Network(checkpoint.name, architecture, checkpoint.open_tensors())
