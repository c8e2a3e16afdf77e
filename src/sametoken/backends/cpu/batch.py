"""The ragged batch, in arrays whose addresses never change."""

from collections.abc import Sequence

import numpy as np

from ..interface import Capacity, Heads, Span
from ..ragged import Flattener
from .cache import Bundles, Places
from .kernels.attention import BUNDLE
from .memory import allocate
from .program import Count


class Batch:
    """The inputs of a recorded forward pass."""

    def __init__(self, heads: Heads, capacity: Capacity) -> None:
        self.capacity, self.flattener = capacity, Flattener(heads, capacity, BUNDLE)
        self.num_rows, self.num_logit_rows = Count(), Count()
        self._columns = allocate(4 * capacity.num_rows, np.int32).reshape(4, -1)
        self.token_ids, self.positions, indices, table_starts = self._columns
        self.logit_rows = allocate(capacity.num_rows, np.int32)
        self.bundles = Bundles(allocate(capacity.num_rows * heads.num_queries + 1, np.int32), Count())
        self._page_tables = allocate(self.flattener.max_pages, np.int32)
        self.places = Places(indices, table_starts, self._page_tables[self.flattener.num_source_pages :])
        last_source_rows = np.full(capacity.num_rows, capacity.source_length - 1, np.int32)
        self.source_places = Places(last_source_rows, table_starts, self._page_tables)

    def fill(self, spans: Sequence[Span]) -> None:
        flat = self.flattener.flatten(spans)
        self._columns[:, : len(flat.token_ids)] = flat[:4]
        self.logit_rows[: len(flat.logit_rows)] = flat.logit_rows
        self.bundles.starts[: len(flat.bundle_starts)] = flat.bundle_starts
        self._page_tables[: len(flat.pages)] = flat.pages
        self.num_rows.set(len(flat.token_ids))
        self.num_logit_rows.set(len(flat.logit_rows))
        self.bundles.num_bundles.set(len(flat.bundle_starts) - 1)
