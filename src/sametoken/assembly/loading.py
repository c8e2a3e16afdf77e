"""Loads a model and its drafts. The cheapest checks come first, so that a fault shows before a long download."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from .. import checks, machine
from ..checkpoints.checkpoint import Checkpoint
from ..errors import ArgumentError, ModelError, ResourceError
from ..models.architecture import Architecture
from ..models.families import read_architecture
from ..models.network import Network
from ..text.tokenizer import Tokenizer
from . import selfcheck
from .devices import new_backend
from .language import Language
from .options import QUANTIZED_BITS, Options
from .setup import Draft, Setup

Location: TypeAlias = str | os.PathLike[str]

_DRAFT_BITS, _SPEECH_DRAFT_BITS = 4, 8
_CONTROL_TOKENS = ("<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>")


def load(
    model: Location, draft: Any, revision: str | None, options: Options, *, for_speech: bool = False
) -> tuple[Setup, Language]:
    new_backend(options).close()  # only to find a missing GPU or extra before any download
    checkpoint = Checkpoint(model, revision)
    architecture = read_architecture(checkpoint.config)
    if for_speech and not architecture.encoder:
        raise ModelError(f"{checkpoint.name} is a text model. Transcribing needs a Whisper model")
    if architecture.encoder and not for_speech:
        raise ModelError(f"{checkpoint.name} is a speech model. Use Transcriber, or `sametoken transcribe`")
    if (options.max_model_len or 0) > (limit := architecture.num_positions):
        raise ArgumentError(f"max_model_len is {options.max_model_len}, but {checkpoint.name} has {limit} positions")
    language = Language(checkpoint, architecture.vocab_size)
    sources = _draft_sources(draft)
    if "self" in sources and options.is_on_gpu:
        raise ArgumentError(f"draft='self' is a quantised copy, which device={options.device!r} does not have")
    if "self" in sources and options.quantize == "int4":
        raise ArgumentError("draft='self' is a 4-bit copy, which is no faster than a target with quantize='int4'")
    opened = {each: Checkpoint(each) for each in sources if each not in ("self", "auto", "lookup")}
    for each in opened.values():
        if reason := mismatch(read_architecture(each.config), architecture) or _conflict(each, language, for_speech):
            raise ModelError(f"{each.name} cannot draft for {checkpoint.name}, because {reason}")
    tensors, own_copy = checkpoint.open_tensors(), None
    target = Network(checkpoint.name, architecture, tensors, QUANTIZED_BITS.get(options.quantize or ""))
    named: dict[Any, Draft] = {source: _draft_network(each, target, options) for source, each in opened.items()}
    if "self" in sources:
        name = f"the 4-bit copy of {checkpoint.name}"
        own_copy = named["self"] = Network(name, architecture, tensors, _DRAFT_BITS, borrows=True)
    drafts = [named.get(source, "lookup") for source in sources]
    if named and options.draft_tokens is None:
        drafts.append("lookup")  # it is free, and the controller uses it only where it is the better guess
    setup = Setup(target, list(dict.fromkeys(drafts)), options, own_copy)
    load_networks(setup.networks, options)
    return setup, language


def mismatch(draft: Architecture, target: Architecture) -> str | None:
    """Why one model cannot read the other's input, if it cannot."""
    ours, theirs = (
        f"{each.num_bands} mel bands in {2 * each.length} frames" if each else "text alone"
        for each in (target.encoder, draft.encoder)
    )
    return None if ours == theirs else f"it reads {theirs}, and the target reads {ours}"


def load_networks(networks: Sequence[Network], options: Options) -> None:
    """The first is the target. A draft needs no check, since it cannot change an output."""
    with contextlib.closing(new_backend(options)) as backend:
        needed = sum(min(each.num_bytes, each.num_values * backend.max_weight_bytes) for each in networks)
        if needed > (available := backend.available_bytes()):
            raise ResourceError(
                f"the weights of {' and '.join(each.name for each in networks)} need {machine.format_bytes(needed)}"
                f" of {backend.memory_name}, and {machine.format_bytes(available)} is available"
            )
        for network in networks:
            network.load(backend)
        if options.is_on_gpu:
            with contextlib.closing(new_backend(Options())) as reference:
                selfcheck.check(networks[0], backend, reference)


def _draft_sources(draft: Any) -> list[Any]:
    if draft is None:
        return []
    sources = draft if isinstance(draft, list | tuple) else [draft]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        raise ArgumentError(f"draft must be None, a name, a folder or a list of these, not {checks.describe(draft)}")
    return list(sources)


def _conflict(draft: Checkpoint, language: Language, for_speech: bool) -> str | None:
    target, tokenizer = language.tokenizer, Tokenizer(draft)
    if conflict := target.first_conflict(tokenizer):
        token_id, ours, theirs = conflict
        return f"their tokenizers differ: token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
    for token in _CONTROL_TOKENS if for_speech else ():
        if (their_id := tokenizer.id_of(token)) != (our_id := target.id_of(token)):
            return f"their vocabularies differ: {token} is {their_id} in the draft and {our_id} in the target"
    return None


def _draft_network(checkpoint: Checkpoint, target: Network, options: Options) -> Network:
    architecture, tensors = read_architecture(checkpoint.config), checkpoint.open_tensors()
    bits = None if options.is_on_gpu else _SPEECH_DRAFT_BITS if architecture.encoder else _DRAFT_BITS
    network = Network(checkpoint.name, architecture, tensors, bits)
    if network.has_encoder_of(target):
        return Network(checkpoint.name, architecture, tensors, bits, borrows=True)
    return network
