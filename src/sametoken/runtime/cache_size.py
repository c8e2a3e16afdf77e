"""Shares free memory among the pages and slots of a target and its drafts. On the CPU, unused ones cost nothing."""

import bisect
from collections.abc import Sequence

from ..backends.cache_spec import PAGE_SIZE, CacheGroup, CacheLayout, pages_for
from ..backends.interface import Backend
from ..config import EngineConfig
from ..engine.hidden_states import HiddenStates
from ..engine.kv_cache import KVCacheManager
from ..engine.page_pool import PagePool
from ..engine.state_cache import MIN_SLOTS
from ..errors import ResourceError
from ..models.loaded_head import LoadedHead
from ..models.loaded_model import LoadedModel
from ..utils.machine import available_bytes, format_bytes
from .working_memory import working_bytes

_CACHE_SHARE_OF_FREE_MEMORY = 0.5
_IDLE_SHARE_OF_CACHE = 0.25
_STATES_SHARE_OF_CACHE = 0.5
_SNAPSHOTS_EACH, _MIN_CONVERSATIONS = 4, 16  # idle ones: as many as a full batch of conversations leaves


def least_bytes(models: Sequence[LoadedModel], backend: Backend) -> int:
    """What the recurrent layers need to run one sequence."""
    return MIN_SLOTS * _slot_bytes(models, backend)


class CacheSize:
    def __init__(
        self,
        models: Sequence[LoadedModel],
        config: EngineConfig,
        backend: Backend,
        context_length: int,
        useful_pages: int,
        memory_share: float,
    ) -> None:
        """The first of the `models` is the target."""
        self._models, self._config, self._backend, self._context_length = models, config, backend, context_length
        available, slot_bytes = backend.available_bytes(), _slot_bytes(models, backend)
        if config.is_on_gpu:
            available = max(available - working_bytes(models, config), 0)
        elif mapped_bytes := sum(each.mapped_bytes for each in models):
            available = min(available, available_bytes(mapped_bytes))
        budget = int(available * _CACHE_SHARE_OF_FREE_MEMORY * memory_share)
        self._max_idle_snapshots = _SNAPSHOTS_EACH * max(config.max_num_seqs, _MIN_CONVERSATIONS)
        useful_slots = MIN_SLOTS * config.max_num_seqs + self._max_idle_snapshots
        self._num_slots = max(MIN_SLOTS, min(useful_slots, int(budget * _STATES_SHARE_OF_CACHE) // (slot_bytes or 1)))
        state_bytes = self._num_slots * slot_bytes
        if config.cache_tokens is None:
            self._num_pages = max(1, bisect.bisect(range(1, useful_pages + 1), budget - state_bytes, key=self._bytes))
        else:
            self._num_pages = pages_for(config.cache_tokens)
        if (needed := self._bytes(self._num_pages) + state_bytes) > available:
            raise ResourceError(
                f"a cache of {self._num_pages * PAGE_SIZE} tokens needs {format_bytes(needed)} of"
                f" {backend.memory_name}, and {format_bytes(available)} is available."
                " Lower cache_tokens, or free some memory"
            )

    def new_cache(self, layout: CacheLayout) -> KVCacheManager:
        num_pages = self._num_pages
        pools = [PagePool(self._group_pages(group, num_pages), self._max_idle(num_pages)) for group in layout.groups]
        slots = PagePool(self._num_slots, self._max_idle_snapshots) if layout.states else None
        return KVCacheManager(layout, pools, slots, prefix_cache=self._config.prefix_cache)

    def _bytes(self, num_pages: int) -> int:
        """With so many pages in each full-attention layer."""
        groups = [group for each in self._models for group in each.model.cache_layout.groups]
        total = sum(self._group_pages(group, num_pages) * self._backend.page_bytes(group) for group in groups)
        heads = (each.model for each in self._models if isinstance(each, LoadedHead))
        return total + num_pages * max((HiddenStates.page_bytes(head.hidden_size) for head in heads), default=0)

    def _max_idle(self, num_pages: int) -> int | None:
        if self._config.cache_tokens:
            return None
        if self._models[0].model.cache_layout.encoder_length:  # a prefix is of no use under another encoder input
            return pages_for(self._context_length)
        return int(num_pages * _IDLE_SHARE_OF_CACHE)

    def _group_pages(self, group: CacheGroup, num_pages: int) -> int:
        """A sliding-window group needs a window for each sequence, a step's new tokens, and room for prefixes."""
        config = self._config
        if config.cache_tokens or group.window_pages is None:
            return num_pages
        in_use = config.max_num_seqs * group.window_pages + pages_for(config.max_num_batched_tokens)
        return min(num_pages, in_use + (self._max_idle(num_pages) or 0))


def _slot_bytes(models: Sequence[LoadedModel], backend: Backend) -> int:
    return sum(backend.slot_bytes(states) for each in models if (states := each.model.cache_layout.states))
