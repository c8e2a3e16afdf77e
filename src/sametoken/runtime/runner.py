"""A model together with its cache."""

from collections import deque
from collections.abc import Sequence

from ..backends.choice import Choice, Pick
from ..backends.interface import Backend, Capacity, Logits, Span
from ..models.network import Network
from .costs import Costs, Load
from .pages import PagePool, PageTable
from .reader import SourceReader


class Runner:
    def __init__(
        self, network: Network, backend: Backend, capacity: Capacity, pool: PagePool, target: "Runner | None" = None
    ) -> None:
        self._target = target
        self.network = network
        self.architecture = network.architecture
        self.backend = backend
        self.capacity = capacity
        self.pool = pool
        self.costs = Costs(self.architecture, network.num_bytes / network.num_values)
        self.pass_seconds = 0.0  # of the last pass that is known to have ended
        self._untimed: deque[tuple[Load, Logits]] = deque()
        self._cache = backend.new_cache(len(self.architecture.layers), self.architecture.heads, capacity.num_pages)
        self.prepare()

    def prepare(self) -> None:
        """Bind the network's present weights. What the cache holds from other weights must be forgotten."""
        model, backend, cache = self.architecture, self.backend, self._cache
        self._forward = backend.prepare(self.network.decoder.forward, cache, self.capacity)
        self.reader: SourceReader | None = None
        if model.encoder:
            self.reader = SourceReader(self.network, backend, cache, self._target.reader if self._target else None)

    def read_source(self, table: PageTable) -> None:
        """Fill the table's source pages, unless that has been done."""
        if self.reader and table.sequence.source and table.source and not table.source.is_written:
            self.reader.read(table.sequence.source, table.source.pages)
            table.source.is_written = True

    def run(self, spans: Sequence[Span]) -> Logits:
        try:
            logits = self._forward(spans)
        except BaseException:
            self.pool.forget_prefixes()  # pages were published on the promise of this pass
            raise
        self._untimed.append((Load.of(spans), logits))
        self._record_costs()
        return logits

    def choose(self, logits: Logits, choices: Sequence[Choice]) -> list[Pick]:
        picks = self.backend.choose(logits, choices)
        self._record_costs()
        return picks

    def _record_costs(self) -> None:
        while self._untimed and (seconds := self.backend.seconds_taken(self._untimed[0][1])) is not None:
            self.costs.record(self._untimed.popleft()[0], seconds)
            self.pass_seconds = seconds


def span_of(table: PageTable, start: int, token_ids: Sequence[int], num_logits: int) -> Span:
    positions = table.sequence.positions(start, start + len(token_ids))
    return Span(token_ids, positions, start, table.pages, num_logits, table.source.pages if table.source else ())
