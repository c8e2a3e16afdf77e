"""Checks and loads the drafts that an engine's options name."""

import logging
from collections.abc import Sequence

from ..config import EngineConfig, Location
from ..errors import ArgumentError, ModelError
from ..loader.checkpoint import Checkpoint
from ..loader.locate import open_checkpoint
from ..loader.tensors import Tensors
from ..models.families import build_mtp
from ..models.loaded_head import LoadedHead, mtp_prefix, mtp_tensors
from ..models.loaded_model import LoadedModel, have_same_encoder
from ..models.model import Model
from ..text.tokenizer import Tokenizer
from .checkpoints import already_quantized, model_of, tensors_of
from .loaded_models import DraftSource

BUILT_IN_DRAFTS = ("auto", "lookup", "mtp", "self")
_SELF_DRAFT_BITS = 4

_log = logging.getLogger("sametoken")


def check_draft(name: str, draft: Model, target_name: str, target: Model, other_reason: str | None) -> None:
    """Refuses a draft model that cannot read the target's input, or against which there is another reason."""
    ours, theirs = target.input_description, draft.input_description
    if reason := other_reason if ours == theirs else f"it reads {theirs}, and the target reads {ours}":
        raise ModelError(f"{name} cannot draft for {target_name}, because {reason}")


class Drafts:
    """Making one checks all that needs no weights, so that a fault shows before a long download."""

    def __init__(
        self,
        target: Checkpoint,
        model: Model,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        controls: Sequence[str],
    ) -> None:
        """`model` and `tokenizer` are the target's. A draft model must give the `controls` the same ids."""
        self._config, self._mtp = config, build_mtp(target.config)
        if "self" in config.drafts:
            _check_self_draft(target, config)
        if "mtp" in config.drafts and not self._mtp:
            kind = model.model_type
            raise ModelError(f"draft='mtp' needs a multi-token-prediction layer, and {kind} models have none")
        self._checkpoints = {name: open_checkpoint(name) for name in config.drafts if name not in BUILT_IN_DRAFTS}
        self.checkpoints: dict[LoadedModel, Checkpoint] = {}  # of the draft models, after `load`
        self._models = {name: model_of(each) for name, each in self._checkpoints.items()}
        for name, each in self._checkpoints.items():
            mismatch = _token_mismatch(Tokenizer(each), tokenizer, controls) if tokenizer else None
            check_draft(each.name, self._models[name], target.name, model, mismatch)

    def load(self, target: LoadedModel, tensors: Tensors) -> tuple[list[DraftSource], list[LoadedModel]]:
        """Returns the drafts in the options' order, and those of them that come from the target's `tensors`."""
        config, own = self._config, dict[Location, LoadedModel]()
        loaded: dict[Location, DraftSource] = {name: self._draft_model(name, target) for name in self._models}
        if "self" in config.drafts:
            name = f"the 4-bit copy of {target.name}"
            own["self"] = LoadedModel(name, target.model, tensors, _SELF_DRAFT_BITS, shares_encoder=True)
        if self._mtp and (head := _mtp_head(self._mtp, tensors, target, config)):
            own["mtp"] = head
        loaded |= own
        names = [each for name in config.drafts for each in (("lookup", "mtp") if name == "auto" else (name,))]
        if loaded and config.draft_tokens is None:
            names.append("lookup")  # it is free, and the controller uses it only where it does better
        return list(dict.fromkeys(loaded.get(name, "lookup") for name in names)), list(own.values())

    def _draft_model(self, name: Location, target: LoadedModel) -> LoadedModel:
        checkpoint, model = self._checkpoints[name], self._models[name]
        tensors, bits = tensors_of(checkpoint, model), model.draft_bits
        draft = LoadedModel(checkpoint.name, model, tensors, bits)
        if have_same_encoder(draft, target):
            draft = LoadedModel(checkpoint.name, model, tensors, bits, shares_encoder=True)
        self.checkpoints[draft] = checkpoint
        return draft


def _check_self_draft(target: Checkpoint, config: EngineConfig) -> None:
    if target.quantized_types:
        advice = "A smaller file can be the draft"
        raise ArgumentError(f"{already_quantized(target)}, so draft='self' has no copy to make. {advice}")
    if config.quantize == "int4":
        raise ArgumentError("draft='self' is a 4-bit copy, which is no faster than a target with quantize='int4'")


def _mtp_head(model: Model, tensors: Tensors, target: LoadedModel, config: EngineConfig) -> LoadedHead | None:
    """Fine-tuning often drops the layer or leaves it in another shape, which is an error only with draft='mtp'."""
    is_wanted, is_stored = "mtp" in config.drafts, bool(mtp_tensors(target.model, tensors))
    if is_wanted and not is_stored:
        raise ModelError(f"draft='mtp' needs the tensors {mtp_prefix(target.model)}*, and {target.name} has none")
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
