"""Lays a batch's spans end to end, in the integer arrays that kernels read.

This is the last check before kernels that have none. Requests were validated long before, so a failure here is a bug.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from . import ops
from .cache_spec import MAX_LOGGED_TOKENS, PAGE_SIZE, CrossAttentionSpec, pages_for
from .graph import Graph
from .interface import NO_SLOT, Capacity, KVCache, Span

_ALIGNMENT = 4  # integers, which make 16 bytes, so that a count can be read as 64 bits
_NO_LIMIT = 2**31 - 1
_MAX_SHARING_ROWS = 8  # a longer span fills its tiles alone


class SlotMapping(NamedTuple):
    """Where each row's keys and values go. That slot is also the last one that the row attends to."""

    indices: Any  # [row]: the token's index in its sequence
    table_starts: Any  # [row]: where its sequence's page table starts in `page_tables`
    page_tables: Any


class QueryTiles(NamedTuple):
    """Runs of up to `size` consecutive queries, which share one reading of the pages that they have in common.

    The queries that read one key-value head are numbered `row * queries_per_kv + head`.
    """

    starts: Any  # [tile], and then the number of queries
    count: Any  # [1]
    size: int


class ScanPlan(NamedTuple):
    """The spans' `StateSpan`s. A *step* is one token of a scan: a row of the batch, or an entry of a log."""

    num_spans: Any
    spans: Any  # [span]: its first step, its source and its log's slot; and then the number of steps
    steps: Any  # [step]: its row, or -1 - its entry; and its target
    num_logged: Any
    logged: Any  # [draft token]: its row, its log's slot and its entry


@dataclass(frozen=True)
class BatchArrays:
    """Views of a `RaggedBatch`'s block, or of a device's copy of it. A count is one integer followed by zeros."""

    num_rows: Any
    num_logit_rows: Any
    token_ids: Any
    positions: Any
    logit_rows: Any
    slot_mappings: list[SlotMapping]  # by `CacheLocation.table`
    query_tiles: dict[int, QueryTiles]  # by `Heads.queries_per_kv`
    encoder_tiles: dict[int, QueryTiles]  # for cross-attention: neighbours with one encoder input share them
    scans: ScanPlan | None


class RaggedBatch:
    """All that changes from step to step, in one block of int32 whose address never changes."""

    def __init__(
        self, graph: Graph, cache: KVCache, capacity: Capacity, tile_size: int, *, shares_prefixes: bool = False
    ) -> None:
        """If the backend `shares_prefixes`, a query tile may hold several sequences."""
        self.capacity, self._cache, self._tile_size = capacity, cache, tile_size
        layout, max_rows = cache.layout, capacity.num_rows
        self._heights = {"token_ids": _NO_LIMIT, "positions": _NO_LIMIT}  # of the tables that these index
        for op in graph.ops:
            if isinstance(op, ops.Embed) and op.index in self._heights:
                self._heights[op.index] = min(self._heights[op.index], op.table.shape[0])
            elif isinstance(op, ops.ScaleByPosition):
                self._heights["positions"] = min(self._heights["positions"], op.period * len(op.factors))
        self._is_encoder = any(isinstance(op, ops.BidirectionalAttention) for op in graph.ops)
        full_groups = (index for index, group in enumerate(layout.groups) if not group.sliding_window)
        self._prefix_group = next(full_groups, None) if shares_prefixes and not self._is_encoder else None
        self._tilings = sorted(set(filter(None, map(_tiling_of, graph.ops))))
        pages_each = len(layout.groups) * pages_for(capacity.sequence_length) + pages_for(layout.encoder_length)

        sizes: dict[Any, int] = {"num_rows": 1, "num_logit_rows": 1}
        sizes |= dict.fromkeys(("token_ids", "positions", "indices", "logit_rows", "last_encoder_index"), max_rows)
        sizes |= {("table_starts", table): max_rows for table in range(len(layout.groups) + 1)}
        for tiling in self._tilings:
            sizes |= {("num_tiles", tiling): 1, ("tile_starts", tiling): self.max_tiles(tiling[0], max_rows) + 1}
        if layout.states:
            sizes |= {"num_spans": 1, "spans": 3 * capacity.num_sequences + 1, "num_logged": 1, "logged": 3 * max_rows}
            sizes["steps"] = 2 * (max_rows + capacity.num_sequences * MAX_LOGGED_TOKENS)
        sizes["page_tables"] = capacity.num_sequences * pages_each  # last, because only its start is in use
        self._starts: dict[Any, int] = {}
        total = 0
        for name, size in sizes.items():
            self._starts[name], total = total, total + -(-size // _ALIGNMENT) * _ALIGNMENT
        self.block = np.zeros(total, np.int32)
        self.num_rows = self.num_logit_rows = self.num_used = 0
        self._write("last_encoder_index", [layout.encoder_length - 1] * max_rows)

    def max_tiles(self, queries_per_kv: int, num_rows: int) -> int:
        return min(num_rows, self.capacity.num_sequences) + num_rows * queries_per_kv // self._tile_size

    @property
    def first_token_id(self) -> int:
        """Where the rows' token ids start in the block."""
        return self._starts["token_ids"]

    @property
    def num_scratch_pages(self) -> int:
        """A text encoder's own keys and values lie in these, as if they were the first cache group."""
        return pages_for(self.capacity.num_rows) + self.capacity.num_sequences

    def arrays(self, block: Any) -> BatchArrays:
        views = {name: block[start:] for name, start in self._starts.items()}
        indices = [*[views["indices"]] * len(self._cache.num_pages), views["last_encoder_index"]]
        tiles = {
            tiling: QueryTiles(views["tile_starts", tiling], views["num_tiles", tiling], self._tile_size)
            for tiling in self._tilings
        }
        return BatchArrays(
            **{name: views[name] for name in ("num_rows", "num_logit_rows", "token_ids", "positions", "logit_rows")},
            slot_mappings=[
                SlotMapping(each, views["table_starts", table], views["page_tables"])
                for table, each in enumerate(indices)
            ],
            query_tiles={ratio: each for (ratio, is_cross), each in tiles.items() if not is_cross},
            encoder_tiles={ratio: each for (ratio, is_cross), each in tiles.items() if is_cross},
            scans=ScanPlan(*(views[name] for name in ScanPlan._fields)) if self._cache.layout.states else None,
        )

    def fill(self, spans: Sequence[Span]) -> None:
        self._fill_rows(spans)
        self._fill_page_tables(spans)
        if self._cache.layout.states:
            self._fill_scans(spans)
        for tiling in self._tilings:
            ratio, is_cross = tiling
            counts = _rows_by_encoder_input(spans) if is_cross else _rows_by_prefix(spans, self._prefix_group)
            starts = tile_starts([count * ratio for count in counts], self._tile_size)
            self._write(("tile_starts", tiling), starts)
            self.block[self._starts["num_tiles", tiling]] = len(starts) - 1

    def _fill_rows(self, spans: Sequence[Span]) -> None:
        token_ids, positions, indices, logit_rows = list[int](), list[int](), list[int](), list[int]()
        for span in spans:
            count = len(span.token_ids)
            require(count > 0 and count == len(span.positions) and 0 <= span.num_logits <= count, "a span's size")
            require(0 <= span.start <= self.capacity.sequence_length - count, "a token's index")
            token_ids += span.token_ids
            positions += span.positions
            indices += range(span.start, span.start + count)
            logit_rows += range(len(token_ids) - span.num_logits, len(token_ids))
        require(len(token_ids) <= self.capacity.num_rows, "the number of rows")
        require(len(spans) <= self.capacity.num_sequences, "the number of sequences")
        require(min(token_ids) >= 0 and max(token_ids) < self._heights["token_ids"], "a token id")
        require(min(positions) >= 0 and max(positions) < self._heights["positions"], "a position")
        self._write("token_ids", token_ids)
        self._write("positions", positions)
        self._write("indices", indices)
        self._write("logit_rows", logit_rows)
        self.block[self._starts["num_rows"]] = self.num_rows = len(token_ids)
        self.block[self._starts["num_logit_rows"]] = self.num_logit_rows = len(logit_rows)

    def _fill_page_tables(self, spans: Sequence[Span]) -> None:
        cache, pages = self._cache, list[int]()

        def add_tables(number: int, tables: list[Sequence[int]], num_pages: int) -> None:
            first, starts = len(pages), list[int]()
            for span, table in zip(spans, tables, strict=True):
                starts += [len(pages)] * len(span.token_ids)
                pages.extend(table)
            check_pages(pages[first:], num_pages)
            self._write(("table_starts", number), starts)

        lengths = [pages_for(span.start + len(span.token_ids)) for span in spans]
        if self._is_encoder:
            require(all(not span.start and span.encoder_length == len(span.token_ids) for span in spans), "an input")
            add_tables(0, [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))], self.num_scratch_pages)
        for group, num_pages in enumerate(() if self._is_encoder else cache.num_pages):
            tables = [span.page_tables[group][:length] for span, length in zip(spans, lengths, strict=True)]
            require(list(map(len, tables)) == lengths, "a page table's length")
            add_tables(group, tables, num_pages)
        if (encoder_group := cache.layout.encoder_group) is not None:
            tables = [span.encoder_pages for span in spans]
            lengths = [cache.layout.encoder_pages(encoder_group, span.encoder_length) for span in spans]
            require(list(map(len, tables)) == lengths, "an encoder input's length")
            add_tables(len(cache.num_pages), tables, cache.num_pages[encoder_group])
        if cache.layout.has_ragged_encoder:
            last_indices = [span.encoder_length - 1 for span in spans for _ in span.token_ids]
            require(min(last_indices) >= 0 and max(last_indices) < cache.layout.encoder_length, "an input's length")
            self._write("last_encoder_index", last_indices)
        self._write("page_tables", pages)
        self.num_used = self._starts["page_tables"] + len(pages)

    def _fill_scans(self, spans: Sequence[Span]) -> None:
        firsts, steps, logged, row = list[int](), list[int](), list[int](), 0
        for span in spans:
            assert span.state
            (source, log, num_replayed, targets), rows = span.state, range(row, row + len(span.token_ids))
            origins = [*range(-1, -1 - num_replayed, -1), *rows]
            num_drafts = len(origins) - len(targets)
            require(0 <= num_replayed <= MAX_LOGGED_TOKENS and 0 <= num_drafts <= MAX_LOGGED_TOKENS, "a log's length")
            require(not targets or num_drafts <= len(rows), "a state's place in its log")
            check_pages([log, *targets, *([] if source == NO_SLOT else [source])], self._cache.num_slots)
            firsts += (len(steps) // 2, source, log)
            steps += chain.from_iterable(zip_longest(origins, targets, fillvalue=NO_SLOT))
            for entry, origin in enumerate(origins[len(targets) :]):
                logged += (origin, log, entry) if origin >= 0 else ()
            row = rows.stop
        self._write("num_spans", [len(spans)])
        self._write("spans", [*firsts, len(steps) // 2])
        self._write("steps", steps)
        self._write("num_logged", [len(logged) // 3])
        self._write("logged", logged)

    def _write(self, name: Any, values: list[int]) -> None:
        start = self._starts[name]
        self.block[start : start + len(values)] = values


def _tiling_of(op: ops.Op) -> tuple[int, bool] | None:
    """The queries for each key-value head, and whether they attend to an encoder's output."""
    if isinstance(op, ops.PagedAttention):
        return op.spec.heads.queries_per_kv, isinstance(op.spec, CrossAttentionSpec)
    return (op.heads.queries_per_kv, False) if isinstance(op, ops.BidirectionalAttention) else None


def _rows_by_encoder_input(spans: Sequence[Span]) -> list[int]:
    runs = groupby(spans, lambda span: (span.encoder_length, span.encoder_pages))
    return [sum(len(span.token_ids) for span in run) for _, run in runs]


def _rows_by_prefix(spans: Sequence[Span], group: int | None) -> list[int]:
    """Short spans join their neighbours if the first half of their pages is the same. The kernel finds how much is."""
    counts = list[int]()
    leader: Sequence[int] = ()
    for span in spans:
        is_short, middle = len(span.token_ids) <= _MAX_SHARING_ROWS, span.start // (2 * PAGE_SIZE)
        table = span.page_tables[group] if group is not None and is_short and middle else ()
        if middle < min(len(table), len(leader)) and table[middle] == leader[middle]:
            counts[-1] += len(span.token_ids)
        else:
            counts.append(len(span.token_ids))
            leader = table
    return counts


def tile_starts(queries_by_sequence: Sequence[int], tile_size: int) -> list[int]:
    starts, first = list[int](), 0
    for count in queries_by_sequence:
        starts += range(first, first + count, tile_size)
        first += count
    return [*starts, first]


def check_encoder_pages(pages: Sequence[int], cache: KVCache | None) -> None:
    require(len(pages) == (pages_for(cache.layout.encoder_length) if cache else 0), "an encoder input's length")
    if cache and cache.layout.encoder_group is not None:
        check_pages(pages, cache.num_pages[cache.layout.encoder_group])


def check_pages(pages: Sequence[int], num_pages: int) -> None:
    require(min(pages) >= 0 and max(pages) < num_pages, "a page number")


def require(condition: bool, what: str) -> None:
    if not condition:
        raise IndexError(f"{what} is out of range")
