"""A model together with its cache."""

import time
from collections.abc import Sequence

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
        self.prepare()

    def prepare(self) -> None:
        """Bind the network's present weights to a new, empty cache."""
        model, backend = self.architecture, self.backend
        cache = backend.new_cache(len(model.layers), model.heads, self.capacity.num_pages)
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
        start = time.perf_counter()
        try:
            logits = self._forward(spans)
        except BaseException:
            self.pool.forget_prefixes()  # pages were published on the promise of this pass
            raise
        self.costs.record(Load.of(spans), time.perf_counter() - start)
        return logits


def span_of(table: PageTable, start: int, token_ids: Sequence[int], num_logits: int) -> Span:
    positions = table.sequence.positions(start, start + len(token_ids))
    return Span(token_ids, positions, start, table.pages, num_logits, table.source.pages if table.source else ())
