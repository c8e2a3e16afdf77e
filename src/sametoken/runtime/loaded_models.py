"""Builds an engine's core on models that are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from ..backends.cache_spec import pages_for
from ..backends.devices import create_backend, create_reference
from ..backends.interface import Backend, Capacity
from ..config import EngineConfig
from ..engine.core import EngineCore
from ..engine.model_runner import ModelRunner
from ..engine.text_input_processor import TextInputProcessor
from ..loader.checkpoint import Checkpoint
from ..models.loaded_head import LoadedHead
from ..models.loaded_model import LoadedModel
from ..sampling.defaults import SamplingDefaults
from ..spec_decode.controller import Controller
from ..spec_decode.draft_head import HeadDrafter
from ..spec_decode.draft_model import ModelDrafter
from ..spec_decode.drafter import Drafter
from ..spec_decode.guarded_proposer import GuardedProposer
from ..spec_decode.lookup import LookupDrafter
from ..spec_decode.speculator import Speculator
from ..text.processor import TextProcessor
from ..utils.disk_store import DiskStore
from .cache_size import CacheSize

DraftSource: TypeAlias = LoadedModel | Literal["lookup"]

_MIN_CACHED_CONTEXTS = 16  # with few sequences at a time, the rest is room for prefixes


def backend_for(config: EngineConfig) -> Backend:
    return create_backend(config.device, _kv_dtype(config), config.threads)


def reference_for(config: EngineConfig) -> Backend:
    """The CPU backend that a GPU is checked against."""
    return create_reference(_kv_dtype(config), config.threads)


def _kv_dtype(config: EngineConfig) -> str:
    return "float32" if config.kv_dtype == "auto" else config.kv_dtype  # where no checkpoint has decided it


@dataclass(frozen=True)
class LoadedModels:
    """A target and its drafts. Cores that are built from copies with other options share the weights."""

    target: LoadedModel
    drafts: Sequence[DraftSource]
    config: EngineConfig
    own_drafts: Sequence[LoadedModel] = ()  # those that come from the target's tensors, and are updated with it
    memory_share: float = 1.0  # below 1 if other engines on the machine size their caches at the same time
    checkpoint: Checkpoint | None = None  # the target's, unless its weights came from memory
    disk_store: DiskStore | None = None  # for the pages of prompts

    @property
    def all(self) -> list[LoadedModel]:
        """The target, then the draft models."""
        return [self.target, *(draft for draft in self.drafts if isinstance(draft, LoadedModel))]

    @property
    def context_length(self) -> int:
        num_positions = self.target.model.num_positions
        return min(self.config.max_model_len or num_positions, num_positions)

    def varied(
        self, *, drafts: Sequence[DraftSource] | None = None, disk_store: DiskStore | None = None, **options: Any
    ) -> "LoadedModels":
        """Its cores find no pages on disk, unless it is given a store."""
        drafts = self.drafts if drafts is None else drafts
        return replace(self, drafts=drafts, config=replace(self.config, **options), disk_store=disk_store)

    def build_core(self, useful_pages: int | None = None) -> EngineCore:
        """Unless `cache_tokens` is set, each layer gets `useful_pages`, or as many of them as memory allows."""
        backend, config = backend_for(self.config), self.config
        num_contexts = max(config.max_num_seqs, _MIN_CACHED_CONTEXTS)
        useful_pages = useful_pages or num_contexts * self.pages_per_context()
        size = CacheSize(self.all, config, backend, self.context_length, useful_pages, self.memory_share)
        target = self._runner(self.target, backend, size, None)
        drafters = [self._drafter(draft, target, size) for draft in dict.fromkeys(self.drafts)]
        vocab_size, length = target.model.vocab_size, config.draft_tokens
        proposer = (
            Controller(drafters, vocab_size, target.costs)
            if length is None
            else Speculator(drafters, vocab_size, length)
        )
        return EngineCore(target, GuardedProposer(proposer, vocab_size))

    def input_processor(self, core: EngineCore, text: TextProcessor) -> TextInputProcessor:
        limits, defaults = core.runner.cache.limits, self.sampling_defaults(text)
        return TextInputProcessor(self.target.model, self.context_length, limits, text, defaults)

    def sampling_defaults(self, text: TextProcessor) -> SamplingDefaults:
        model = self.target.model
        if self.checkpoint and self.config.generation_config and model.modality != "audio":
            return SamplingDefaults.read(
                self.checkpoint, model.vocab_size, text.eos_token_ids, bool(model.text_encoder)
            )
        return SamplingDefaults()

    def pages_per_context(self, num_tokens: int | None = None) -> int:
        """For one sequence of that many tokens, or of the whole context, and its encoder input."""
        length = min(num_tokens or self.context_length, self.context_length)
        layout = self.target.model.cache_layout
        return pages_for(length) + layout.encoder_pages(layout.encoder_group or 0, length)

    def _runner(
        self, loaded: LoadedModel, backend: Backend, size: CacheSize, target: ModelRunner | None
    ) -> ModelRunner:
        config, cache = self.config, size.new_cache(loaded.model.cache_layout)
        num_sequences = min(config.max_num_seqs, config.max_num_batched_tokens)
        length = min(self.context_length, max(cache.limits.max_tokens(), 1))
        capacity = Capacity(min(config.max_num_batched_tokens, num_sequences * length), num_sequences, length)
        has_head = target is None and any(isinstance(draft, LoadedHead) for draft in self.drafts)
        runner = ModelRunner(loaded, backend, capacity, cache, target, keeps_hidden_states=has_head)
        # Under an encoder, a prefix is of use only for the very same input. A head's pages depend on its target too.
        if self.disk_store and loaded.disk_key and config.prefix_cache and not cache.layout.encoder_length:
            target_key = self.target.disk_key if isinstance(loaded, LoadedHead) else None
            role = "draft" if target else "target"  # a draft's pages must not reach an output, whatever its weights
            key = (role, loaded.disk_key, target_key, config.kv_dtype, self.context_length)
            runner.keep_prefixes_in(self.disk_store, ascii(key).encode())
        return runner

    def _drafter(self, draft: DraftSource, target: ModelRunner, size: CacheSize) -> Drafter:
        if draft == "lookup":
            return LookupDrafter(keeps_outputs=self.config.prefix_cache)
        runner = self._runner(draft, target.backend, size, target)
        if isinstance(draft, LoadedHead) and target.hidden_states:
            return HeadDrafter(draft, runner, target, target.hidden_states)
        return ModelDrafter(runner, target)
