"""A model together with its cache: the target has a runner, and so has each draft model."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from ..backends.interface import Backend, Capacity, ExportingBackend, KVCache, PassResult, Span
from ..backends.sampling import SampledToken, SamplingMetadata
from ..errors import SametokenError
from ..models.loaded_model import LoadedModel
from ..utils.disk_store import DiskStore
from ..utils.faults import FaultLog
from .alignment import with_queries
from .cost_model import CostModel, Workload
from .disk_prefixes import DiskPrefixes, StoredPool
from .encoder_runner import AudioEncoderRunner, EncoderRunner, TextEncoderRunner
from .hidden_states import HiddenStates
from .kv_cache import KVCacheManager, PageTable

_RECORDING_PERIOD = 6  # in a long run of passes of one shape, which teach the cost model little while all threads wait


def _not_compiled(spans: Sequence[Span]) -> PassResult:
    raise SametokenError("the last update of the weights failed. Repeat it, or load the model again")


class ModelRunner:
    def __init__(
        self,
        loaded: LoadedModel,
        backend: Backend,
        capacity: Capacity,
        cache: KVCacheManager,
        target: "ModelRunner | None" = None,
        *,
        keeps_hidden_states: bool = False,
    ) -> None:
        """A draft model's runner is given its `target`'s."""
        self.loaded, self.model = loaded, loaded.model
        self.backend, self.capacity, self.cache = backend, capacity, cache
        self.costs = CostModel(self.model, loaded.num_bytes / loaded.num_values)
        self.pass_seconds = 0.0  # of the last pass that is known to have ended
        self._target = target
        self._untimed: deque[tuple[Workload, PassResult]] = deque()
        self._last_shape, self._num_repeats = (0.0, 0.0), 0
        self._cost_faults = FaultLog("the cost model failed. Outputs are not affected.")
        self._pages = pages = KVCache.allocate(backend, cache.layout, cache.limits.num_pages, cache.limits.num_slots)
        cache.copy_page = lambda group, source, target: backend.copy_page(pages.storage[group], source, target)
        self.hidden_states = HiddenStates(backend, cache, self.model.hidden_size) if keeps_hidden_states else None
        self.disk: DiskPrefixes | None = None
        self.compile()

    def keep_prefixes_in(self, store: DiskStore, key: bytes) -> None:
        """`key` stands for all that the contents of its pages depend on, besides their tokens."""
        backend, cache, pages, loaded = cast(ExportingBackend, self.backend), self.cache, self._pages, self.loaded
        hidden_states = self.hidden_states

        def views(group: int, page: int) -> list[Any]:
            own = backend.view_page(pages.storage[group], page)
            return [own, *(hidden_states.views(backend, group, page) if hidden_states else ())]

        key += b"with hidden states" if hidden_states else b""
        pools = [
            StoredPool(pool, backend, functools.partial(views, group), store, key + b"group %d:" % group)
            for group, pool in enumerate(cache.pools)
        ]
        if cache.states:
            pools.append(
                StoredPool(
                    cache.states.pool,
                    backend,
                    lambda n: [backend.view_state(pages.states, n)],
                    store,
                    key + b"snapshot:",
                )
            )
        self.disk = DiskPrefixes(cache, pools, lambda: loaded.disk_key is not None)

    def compile(self) -> None:
        """Bind the model's present weights. What the cache holds from other weights must be forgotten."""
        graph = self.model.graph_for_draft_head if self.hidden_states else self.model.graph
        if not self.hidden_states and not graph.input:  # a draft head feeds its hidden states back to itself
            graph = graph.select("logits")
        if self.model.encoder and not self._target:
            graph = with_queries(graph)
        # The old passes go first. The new ones may need their memory, and if that fails, the old ones must not run.
        self._forward: Callable[[Sequence[Span]], PassResult] = _not_compiled
        self.encoder: EncoderRunner | None = None
        self._untimed.clear()
        forward = self.backend.compile(graph, self.loaded.weights, self._pages, self.capacity)
        if self.model.encoder or self.model.text_encoder:
            kind = TextEncoderRunner if self.model.text_encoder else AudioEncoderRunner
            self.encoder = kind(self.loaded, self.backend, self._pages, self._target.encoder if self._target else None)
        self._forward = forward

    def run_encoder(self, tables: Iterable[PageTable]) -> None:
        """Fill the pages of those of the tables' encoder inputs that are not written yet."""
        due = {
            table.encoder: table.sequence.encoder_input
            for table in tables
            if table.encoder and table.sequence.encoder_input and not table.encoder.is_written
        }
        if self.encoder and due:
            self.encoder.run([(encoder_input, held.pages) for held, encoder_input in due.items()])
            for held in due:
                held.is_written = True

    def run(self, spans: Sequence[Span]) -> PassResult:
        try:
            result = self._forward(spans)
        except BaseException:
            self.cache.forget_prefixes()  # some pages entered the prefix cache before this pass filled them
            raise
        if self.cache.states:
            self.cache.states.end_pass()
        self._untimed.append((Workload.of(spans), result))
        self._record_costs()
        return result

    def sample(self, result: PassResult, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        tokens = result.sample(metadata)
        self._record_costs()
        return tokens

    def _record_costs(self) -> None:
        while self._untimed and (seconds := self._untimed[0][1].seconds()) is not None:
            workload, self.pass_seconds = self._untimed.popleft()[0], seconds
            shape = (workload.rows, workload.logit_rows)
            self._last_shape, self._num_repeats = shape, self._num_repeats + 1 if shape == self._last_shape else 0
            if self._num_repeats < 2 * _RECORDING_PERIOD or not self._num_repeats % _RECORDING_PERIOD:
                with self._cost_faults:
                    self.costs.record(workload, seconds)


def span_of(table: PageTable, start: int, token_ids: Sequence[int], num_logits: int) -> Span:
    positions = table.sequence.positions(start, start + len(token_ids))
    encoder_pages, length = table.encoder.pages if table.encoder else (), table.sequence.encoder_length
    return Span(token_ids, positions, start, table.pages, num_logits, encoder_pages, encoder_length=length)
