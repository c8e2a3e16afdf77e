"""A model together with its cache."""

import time
from collections.abc import Sequence

from ..backends.interface import Backend, Capacity, Logits, Span
from ..models.network import Network
from .costs import Costs, Load
from .pages import PagePool, PageTable


class Runner:
    def __init__(self, network: Network, backend: Backend, capacity: Capacity, pool: PagePool) -> None:
        self.network = network
        self.architecture = network.architecture
        self.backend = backend
        self.capacity = capacity
        self.pool = pool
        self.costs = Costs(self.architecture, network.num_bytes / network.num_values)
        self.prepare()

    def prepare(self) -> None:
        """Bind the network's present weights to a new, empty cache."""
        shape = (len(self.architecture.layers), self.architecture.heads)
        self._forward = self.backend.prepare(self.network.decoder.forward, *shape, self.capacity)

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
    return Span(token_ids, table.sequence.positions(start, start + len(token_ids)), start, table.pages, num_logits)
