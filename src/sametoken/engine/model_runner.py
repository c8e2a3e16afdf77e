"""A model together with its cache: the target has a runner, and so has each draft model."""

from collections import deque
from collections.abc import Sequence

from ..backends.interface import Backend, Capacity, KVCache, PassResult, Span
from ..backends.sampling import SampledToken, SamplingMetadata
from ..models.loaded_model import LoadedModel
from .cost_model import CostModel, Workload
from .encoder_runner import EncoderRunner
from .hidden_states import HiddenStates
from .kv_cache import KVCacheManager, PageTable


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
        self.loaded, self.model, self.backend, self.capacity, self.cache = (
            loaded,
            loaded.model,
            backend,
            capacity,
            cache,
        )
        self.costs = CostModel(self.model, loaded.num_bytes / loaded.num_values)
        self.pass_seconds = 0.0  # of the last pass that is known to have ended
        self._target = target
        self._untimed: deque[tuple[Workload, PassResult]] = deque()
        num_slots = cache.states.pool.num_pages if cache.states else 0
        self._pages = KVCache.allocate(backend, cache.layout, [pool.num_pages for pool in cache.pools], num_slots)
        self.hidden_states = HiddenStates(cache, self.model.hidden_size) if keeps_hidden_states else None
        self.compile()

    def compile(self) -> None:
        """Bind the model's present weights. What the cache holds from other weights must be forgotten."""
        graph = self.model.graph_for_draft_head if self.hidden_states else self.model.graph
        if not self.hidden_states and not graph.input:  # a draft head feeds its hidden states back to itself
            graph = graph.select("logits")
        self._forward = self.backend.compile(graph, self.loaded.weights, self._pages, self.capacity)
        self.encoder: EncoderRunner | None = None
        if self.model.encoder:
            target = self._target.encoder if self._target else None
            self.encoder = EncoderRunner(self.loaded, self.backend, self._pages, target)

    def run_encoder(self, table: PageTable) -> None:
        """Fill the pages of the table's encoder input, unless that has been done."""
        if self.encoder and table.sequence.encoder_input and table.encoder and not table.encoder.is_written:
            self.encoder.run(table.sequence.encoder_input, table.encoder.pages)
            table.encoder.is_written = True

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
            self.costs.record(self._untimed.popleft()[0], seconds)
            self.pass_seconds = seconds


def span_of(table: PageTable, start: int, token_ids: Sequence[int], num_logits: int) -> Span:
    positions = table.sequence.positions(start, start + len(token_ids))
    return Span(token_ids, positions, start, table.pages, num_logits, table.encoder.pages if table.encoder else ())
