"""Builds an engine on loaded networks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from .. import machine
from ..backends.interface import PAGE_SIZE, Backend, Capacity, pages_for
from ..engine.engine import Engine
from ..errors import ResourceError
from ..models.architecture import MAX_POSITIONS
from ..models.network import Network
from ..runtime.pages import PagePool
from ..runtime.runner import Runner
from ..speculation.controller import Controller
from ..speculation.drafter import Drafter
from ..speculation.lookup import LookupDrafter
from ..speculation.model import ModelDrafter
from ..speculation.speculator import Speculator
from .devices import new_backend
from .options import Options

Draft: TypeAlias = Network | Literal["lookup"]

_CACHE_SHARE_OF_FREE_MEMORY = 0.5
_IDLE_SHARE_OF_CACHE = 0.25
_MIN_CACHED_CONTEXTS = 16  # with few sequences at a time, the rest is room for prefixes


@dataclass(frozen=True)
class Setup:
    """Engines built from copies with other options share the weights."""

    target: Network
    drafts: Sequence[Draft]
    options: Options
    own_copy: Network | None = None  # the draft that is the target in fewer bits

    @property
    def networks(self) -> list[Network]:
        return [self.target, *(draft for draft in self.drafts if isinstance(draft, Network))]

    @property
    def num_positions(self) -> int:
        return min(self.target.architecture.num_positions, MAX_POSITIONS)

    @property
    def context_length(self) -> int:
        return min(self.options.max_model_len or MAX_POSITIONS, self.num_positions)

    def varied(self, *, drafts: Sequence[Draft] | None = None, **options: Any) -> "Setup":
        return replace(self, drafts=self.drafts if drafts is None else drafts, options=replace(self.options, **options))

    def build_engine(self, useful_pages: int | None = None) -> Engine:
        """Unless the options fix its size, the cache gets `useful_pages`, or as many of them as memory allows."""
        backend, options = new_backend(self.options), self.options
        source_length, context_pages = self.target.architecture.source_length, pages_for(self.context_length)
        num_contexts = max(options.max_num_seqs, _MIN_CACHED_CONTEXTS)
        num_pages = self._num_pages(backend, useful_pages or num_contexts * (context_pages + pages_for(source_length)))
        num_sequences = min(options.max_num_seqs, options.max_num_batched_tokens)
        length = min(self.context_length, num_pages * PAGE_SIZE)
        num_rows = min(options.max_num_batched_tokens, num_sequences * length)
        capacity = Capacity(num_rows, num_sequences, num_pages, length, source_length)
        vocab_size = self.target.architecture.vocab_size

        # A prefix of one window of sound is of no use to another.
        max_idle = context_pages if source_length else int(num_pages * _IDLE_SHARE_OF_CACHE)

        def runner(network: Network, target: Runner | None = None) -> Runner:
            pool = PagePool(
                num_pages, prefix_cache=options.prefix_cache, max_idle=None if options.cache_tokens else max_idle
            )
            return Runner(network, backend, capacity, pool, target)

        target, lookup = runner(self.target), LookupDrafter(keeps_outputs=options.prefix_cache)
        drafters: list[Drafter] = [
            lookup if draft == "lookup" else ModelDrafter(runner(draft, target), target)
            for draft in dict.fromkeys(self.drafts)
        ]
        if options.draft_tokens is None:
            return Engine(target, Controller(drafters, vocab_size, target.costs))
        return Engine(target, Speculator(drafters, vocab_size, options.draft_tokens))

    def _num_pages(self, backend: Backend, useful_pages: int) -> int:
        """The target and each draft model have this many. On the CPU, a page costs memory only once it is used."""
        page_bytes = sum(backend.page_bytes(len(n.architecture.layers), n.architecture.heads) for n in self.networks)
        available = backend.available_bytes()
        if self.options.cache_tokens is None:
            num_pages = max(1, min(int(available * _CACHE_SHARE_OF_FREE_MEMORY) // page_bytes, useful_pages))
        else:
            num_pages = pages_for(self.options.cache_tokens)
        if num_pages * page_bytes > available:
            raise ResourceError(
                f"a cache of {num_pages * PAGE_SIZE} tokens needs {machine.format_bytes(num_pages * page_bytes)} of"
                f" {backend.memory_name}, and {machine.format_bytes(available)} is available."
                " Lower cache_tokens, or free some memory"
            )
        return num_pages
