"""Builds an engine's core on models that are loaded."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from ...backends.cache_spec import PAGE_SIZE, CacheGroup, pages_for
from ...backends.devices import create_backend
from ...backends.interface import Backend, Capacity
from ...config import EngineConfig
from ...engine.core import EngineCore
from ...engine.input_processor import InputProcessor
from ...engine.kv_cache import KVCacheManager
from ...engine.model_runner import ModelRunner
from ...engine.page_pool import PagePool
from ...errors import ResourceError
from ...models.loaded_model import LoadedModel
from ...spec_decode.controller import Controller
from ...spec_decode.draft_model import ModelDrafter
from ...spec_decode.drafter import Drafter
from ...spec_decode.lookup import LookupDrafter
from ...spec_decode.speculator import Speculator
from ...text.processor import TextProcessor
from ...utils.machine import format_bytes

DraftSource: TypeAlias = LoadedModel | Literal["lookup"]

_CACHE_SHARE_OF_FREE_MEMORY = 0.5
_IDLE_SHARE_OF_CACHE = 0.25
_MIN_CACHED_CONTEXTS = 16  # with few sequences at a time, the rest is room for prefixes


def backend_for(config: EngineConfig) -> Backend:
    return create_backend(config.device, config.kv_dtype, config.threads)


@dataclass(frozen=True)
class LoadedModels:
    """A target and its drafts. Cores that are built from copies with other options share the weights."""

    target: LoadedModel
    drafts: Sequence[DraftSource]
    config: EngineConfig
    self_draft: LoadedModel | None = None  # the draft that is the target in fewer bits
    memory_share: float = 1.0  # below 1 if other engines on the machine size their caches at the same time

    @property
    def all(self) -> list[LoadedModel]:
        """The target, then the draft models."""
        return [self.target, *(draft for draft in self.drafts if isinstance(draft, LoadedModel))]

    @property
    def context_length(self) -> int:
        num_positions = self.target.model.num_positions
        return min(self.config.max_model_len or num_positions, num_positions)

    def varied(self, *, drafts: Sequence[DraftSource] | None = None, **options: Any) -> "LoadedModels":
        return replace(self, drafts=self.drafts if drafts is None else drafts, config=replace(self.config, **options))

    def build_core(self, useful_pages: int | None = None) -> EngineCore:
        """Unless `cache_tokens` is set, each layer gets `useful_pages`, or as many of them as memory allows."""
        backend, config = backend_for(self.config), self.config
        num_contexts = max(config.max_num_seqs, _MIN_CACHED_CONTEXTS)
        num_pages = self._num_pages(backend, useful_pages or num_contexts * self.pages_per_context())
        target = self._runner(self.target, backend, num_pages, None)
        drafters: list[Drafter] = [
            LookupDrafter(keeps_outputs=config.prefix_cache)
            if draft == "lookup"
            else ModelDrafter(self._runner(draft, backend, num_pages, target), target)
            for draft in dict.fromkeys(self.drafts)
        ]
        if config.draft_tokens is None:
            return EngineCore(target, Controller(drafters, target.model.vocab_size, target.costs))
        return EngineCore(target, Speculator(drafters, target.model.vocab_size, config.draft_tokens))

    def input_processor(self, core: EngineCore, text: TextProcessor | None = None) -> InputProcessor:
        return InputProcessor(self.target.model, self.context_length, core.runner.cache.max_sequence_tokens, text)

    def pages_per_context(self, num_tokens: int | None = None) -> int:
        """For one sequence of that many tokens, or of the whole context, and its encoder input."""
        length = min(num_tokens or self.context_length, self.context_length)
        return pages_for(length) + pages_for(self.target.model.cache_layout.encoder_length)

    def _runner(self, loaded: LoadedModel, backend: Backend, num_pages: int, target: ModelRunner | None) -> ModelRunner:
        config, layout = self.config, loaded.model.cache_layout
        pools = [PagePool(self._group_pages(group, num_pages), self._max_idle(num_pages)) for group in layout.groups]
        cache = KVCacheManager(layout, pools, prefix_cache=config.prefix_cache)
        num_sequences = min(config.max_num_seqs, config.max_num_batched_tokens)
        length = min(self.context_length, max(cache.max_sequence_tokens, 1))
        capacity = Capacity(min(config.max_num_batched_tokens, num_sequences * length), num_sequences, length)
        return ModelRunner(loaded, backend, capacity, cache, target)

    def _max_idle(self, num_pages: int) -> int | None:
        if self.config.cache_tokens:
            return None
        if self.target.model.encoder:  # a prefix is of no use under another encoder input
            return pages_for(self.context_length)
        return int(num_pages * _IDLE_SHARE_OF_CACHE)

    def _group_pages(self, group: CacheGroup, num_pages: int) -> int:
        """A sliding-window group needs a window for each sequence, a step's new tokens, and room for prefixes."""
        config = self.config
        if config.cache_tokens or group.window_pages is None:
            return num_pages
        in_use = config.max_num_seqs * group.window_pages + pages_for(config.max_num_batched_tokens)
        return min(num_pages, in_use + (self._max_idle(num_pages) or 0))

    def _num_pages(self, backend: Backend, useful_pages: int) -> int:
        """Of a full-attention layer, in the target and in each draft model. On the CPU, unused pages cost nothing."""
        groups = [group for loaded in self.all for group in loaded.model.cache_layout.groups]

        def num_bytes(num_pages: int) -> int:
            return sum(self._group_pages(group, num_pages) * backend.page_bytes(group) for group in groups)

        available = backend.available_bytes()
        if self.config.cache_tokens is None:
            budget = int(available * _CACHE_SHARE_OF_FREE_MEMORY * self.memory_share)
            num_pages = max(1, bisect.bisect(range(1, useful_pages + 1), budget, key=num_bytes))
        else:
            num_pages = pages_for(self.config.cache_tokens)
        if num_bytes(num_pages) > available:
            raise ResourceError(
                f"a cache of {num_pages * PAGE_SIZE} tokens needs {format_bytes(num_bytes(num_pages))} of"
                f" {backend.memory_name}, and {format_bytes(available)} is available."
                " Lower cache_tokens, or free some memory"
            )
        return num_pages
