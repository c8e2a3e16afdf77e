"""The memory that models will take, worked out before they are loaded."""

from dataclasses import dataclass
from typing import Any, cast

from ..backends.cache_spec import PAGE_SIZE, CacheLayout, pages_for
from ..backends.interface import Backend
from ..engine.hidden_states import HiddenStates
from ..engine.kv_cache import KVCacheManager
from ..models.loaded_head import LoadedHead
from .cache_size import CacheSize, least_bytes
from .loaded_models import LoadedModels
from .loading import loading_bytes, weight_bytes


@dataclass(frozen=True, kw_only=True)
class MemoryNeeds:
    """In bytes, for a target and its drafts together."""

    weights: int
    loading_peak: int
    cache_per_token: int
    cache_per_context: int  # for one sequence that fills the context
    states_per_sequence: int  # of recurrent layers
    available: int


def memory_needs(models: LoadedModels, backend: Backend) -> MemoryNeeds:
    layouts = [each.model.cache_layout for each in models.all]
    heads = (each.model for each in models.all if isinstance(each, LoadedHead))
    hidden_page = max((HiddenStates.page_bytes(head.hidden_size) for head in heads), default=0)
    page = hidden_page + sum(backend.page_bytes(group) for layout in layouts for group in layout.groups)
    context = sum(_context_bytes(layout, models, backend) for layout in layouts)
    return MemoryNeeds(
        weights=weight_bytes(models.all),
        loading_peak=loading_bytes(models.all, models.config, backend),
        cache_per_token=page // PAGE_SIZE,
        cache_per_context=context + hidden_page * pages_for(models.context_length),
        states_per_sequence=least_bytes(models.all, backend),
        available=backend.available_bytes(),
    )


def cache_for_one_context(models: LoadedModels, backend: Backend) -> KVCacheManager:
    """The target's, or as much of it as an engine would make room for. It holds no memory."""
    afterwards = cast(Backend, _AfterLoading(backend, weight_bytes(models.all)))
    size = CacheSize(models.all, models.config, afterwards, models.context_length, models.pages_per_context(), 1.0)
    return size.new_cache(models.target.model.cache_layout)


def _context_bytes(layout: CacheLayout, models: LoadedModels, backend: Backend) -> int:
    """A sliding-window layer holds its window and the tokens of a step."""
    whole, step, total = pages_for(models.context_length), pages_for(models.config.max_num_batched_tokens), 0
    for number, group in enumerate(layout.groups):
        num_pages = min(whole, (group.window_pages or whole) + step)
        total += (num_pages + layout.encoder_pages(number, models.context_length)) * backend.page_bytes(group)
    return total


class _AfterLoading:
    """A backend as it will be once the weights have taken their memory."""

    def __init__(self, backend: Backend, taken_bytes: int) -> None:
        self._backend, self._taken_bytes = backend, taken_bytes

    def available_bytes(self) -> int:
        return max(self._backend.available_bytes() - self._taken_bytes, 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
