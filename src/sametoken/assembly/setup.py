"""Loads a model and its drafts, and builds an engine on them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from .. import checks, machine
from ..backends.cpu.backend import CpuBackend
from ..backends.interface import PAGE_SIZE, Backend, Capacity
from ..engine.engine import Engine
from ..errors import ArgumentError, ModelError, ResourceError
from ..models.architecture import MAX_POSITIONS
from ..runtime.pages import pages_for
from ..runtime.runner import Runner
from ..speculation.drafter import Drafter, Drafters
from ..speculation.lookup import LookupDrafter
from ..speculation.model import ModelDrafter
from .model import Model
from .options import Options

Source: TypeAlias = str | os.PathLike[str]
Draft: TypeAlias = Model | Literal["lookup"]

_DRAFT_LENGTH = 4
_CACHE_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class Setup:
    """Loaded models and options. Engines built from copies with other options share the weights."""

    target: Model
    drafts: Sequence[Draft]
    options: Options

    @classmethod
    def load(cls, model: Source, draft: Any, revision: str | None, options: Options) -> "Setup":
        target = Model(model, revision)
        setup = cls(target, [_open_draft(source, target) for source in _draft_sources(draft)], options)
        if (options.max_model_len or 0) > setup.num_positions:
            raise ArgumentError(
                f"max_model_len is {options.max_model_len}, but {target.name} has {setup.num_positions} positions"
            )
        needed, available = sum(model.weights.num_bytes for model in setup._models), machine.available_bytes()
        if needed > available:
            raise ResourceError(
                f"the weights of {' and '.join(model.name for model in setup._models)} need {_size(needed)} of memory,"
                f" and {_size(available)} is available"
            )
        backend = setup._new_backend()
        for each in setup._models:
            each.load(backend)
        backend.close()
        return setup

    @property
    def num_positions(self) -> int:
        return min(self.target.architecture.num_positions, MAX_POSITIONS)

    @property
    def context_length(self) -> int:
        return self.options.max_model_len or self.num_positions

    def varied(self, *, drafts: Sequence[Draft] | None = None, **options: Any) -> "Setup":
        return Setup(self.target, self.drafts if drafts is None else drafts, replace(self.options, **options))

    def build_engine(self) -> Engine:
        backend, options = self._new_backend(), self.options
        num_pages = self._num_pages(backend)
        num_sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
        length = min(self.context_length, num_pages * PAGE_SIZE)
        capacity = Capacity(
            min(options.max_num_batched_tokens, num_sequences * length), num_sequences, num_pages, length
        )
        vocab_size = self.target.architecture.vocab_size

        def runner(model: Model) -> Runner:
            return Runner(model.decoder, backend, capacity, prefix_cache=options.prefix_cache)

        drafters: list[Drafter] = [
            LookupDrafter() if draft == "lookup" else ModelDrafter(runner(draft), vocab_size) for draft in self.drafts
        ]
        draft_length = _DRAFT_LENGTH if options.draft_tokens is None else options.draft_tokens
        return Engine(runner(self.target), Drafters(drafters, vocab_size), draft_length if drafters else 0)

    @property
    def _models(self) -> list[Model]:
        return [self.target, *(draft for draft in self.drafts if isinstance(draft, Model))]

    def _new_backend(self) -> Backend:
        return CpuBackend(self.options.threads or machine.default_num_threads())

    def _num_pages(self, backend: Backend) -> int:
        """The target and each draft model have this many. A page costs memory only once it has been used."""
        page_bytes = sum(backend.page_bytes(len(m.architecture.layers), m.architecture.heads) for m in self._models)
        available = machine.available_bytes()
        if self.options.cache_tokens is None:
            affordable = int(available * _CACHE_SHARE_OF_FREE_MEMORY) // page_bytes
            num_pages = max(1, min(affordable, max(self.options.max_num_seqs, 16) * pages_for(self.context_length)))
        else:
            num_pages = pages_for(self.options.cache_tokens)
        if num_pages * page_bytes > available:
            raise ResourceError(
                f"a cache of {num_pages * PAGE_SIZE} tokens needs {_size(num_pages * page_bytes)} of memory,"
                f" and {_size(available)} is available. Lower cache_tokens, or free some memory"
            )
        return num_pages


def _draft_sources(draft: Any) -> list[Any]:
    if draft is None:
        return []
    return [draft] if isinstance(draft, str | os.PathLike) else checks.items("draft, if not a name or None,", draft)


def _open_draft(source: Any, target: Model) -> Draft:
    if source in ("auto", "lookup"):
        return "lookup"
    if source == "self":
        raise ArgumentError("draft='self' is not supported. Use 'lookup', or a smaller model with the same tokenizer")
    draft = Model(source)
    if conflict := target.tokenizer.first_conflict(draft.tokenizer):
        token_id, ours, theirs = conflict
        raise ModelError(
            f"{draft.name} cannot draft for {target.name}, because their tokenizers differ:"
            f" token {token_id} is {theirs!r} in the draft and {ours!r} in the target"
        )
    return draft


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.1f} MB"
