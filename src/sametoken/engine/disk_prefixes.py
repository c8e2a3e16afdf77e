"""Keeps the full pages of prompts, and the snapshots among them, on disk, and brings them back into the prefix cache.

An entry is one page of one cache group, or one snapshot. Its key joins the model's with the page's own, which starts
from the cache salt. The engine's thread only copies a page, and another thread writes it.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import ExportingBackend
from ..utils.disk_entry import Entry
from ..utils.disk_store import DiskStore
from .kv_cache import KVCacheManager, PageTable
from .page_pool import PagePool
from .sequence import TokenSequence

_MAX_UNWRITTEN_BYTES = 512 << 20
_READ_SECONDS, _IDLE_READ_SECONDS = 0.03, 0.25  # in one step, if other requests run and if none does
_PAGE_AGE_NS = 1000  # a page counts as used this much earlier than the one before it, without which it is useless


@dataclass(frozen=True, eq=False)
class StoredPool:
    """A pool of pages or slots together with its entries on disk."""

    pool: PagePool
    backend: ExportingBackend
    views: Callable[[int], Sequence[Any]]  # of all the memory that belongs to a page
    store: DiskStore
    prefix: bytes  # of its entries' keys

    def __contains__(self, key: bytes) -> bool:
        return key in self.pool or self.prefix + key in self.store

    def read(self, key: bytes) -> int | None:
        """A page with one user, which now holds the key's entry. None if that is damaged or gone."""
        if not (entry := self.store.read(self.prefix + key)):
            return None
        page = self.pool.allocate()
        for view, stored in zip(self.views(page), entry.arrays, strict=True):
            self.backend.write_memory(view, stored)
        self.pool.publish(key, page)
        return page


class _Write(NamedTuple):
    done: Future[bool]
    num_bytes: int


class DiskPrefixes:
    def __init__(self, cache: KVCacheManager, pools: Sequence[StoredPool], is_valid: Callable[[], bool]) -> None:
        """`pools` are the cache groups', and then the slots' if there are any. `is_valid` until the weights change."""
        self._cache, self._pools, self._is_valid = cache, pools, is_valid
        self._groups, self._snapshots = pools[: len(cache.pools)], pools[-1] if cache.states else None
        self._writes: dict[bytes, _Write] = {}
        self._unwritten_bytes = 0
        self._writer, self._process = ThreadPoolExecutor(1, "sametoken-disk"), os.getpid()

    def num_stored(self, sequence: TokenSequence, max_tokens: int) -> int:
        """How many of a sequence's tokens would be found in full pages after `restore`."""
        if not self._is_valid():
            return 0
        return self._cache.longest_hit(sequence, max_tokens, self._groups, self._snapshots)

    def deadline(self, *, is_idle: bool = False) -> float:
        """When reading that starts now must pause."""
        return time.perf_counter() + (_IDLE_READ_SECONDS if is_idle else _READ_SECONDS)

    def restore(self, table: PageTable, max_tokens: int, deadline: float) -> bool:
        """Read the longest stored prefix of an empty table's sequence. False if the rest must wait for a step."""
        sequence, progress = table.sequence, table.disk
        while not progress.is_restored and self._is_valid():
            if progress.num_stored is None:
                progress.num_stored = self.num_stored(sequence, max_tokens)
                if self._snapshots:  # where the pages end, this sequence will leave a snapshot for the next
                    progress.num_paged = self._cache.longest_hit(sequence, max_tokens, self._groups, None)
            wanted = self._needed_keys(sequence, progress.num_stored)
            if any(each.pool.num_to_acquire(keys) > each.pool.num_available for each, keys in wanted.items()):
                break  # nor can the sequence start now
            num_missing = sum(key not in each.pool for each, keys in wanted.items() for key in keys)
            # If the number has not fallen, an entry cannot be read, or others evict pages as fast as they come.
            progress.is_restored, progress.num_missing = not 0 < num_missing < progress.num_missing, num_missing
            if not progress.is_restored:
                outcome = self._read(wanted, deadline)
                if outcome == "late":
                    return False
                if outcome == "damaged":
                    progress.num_stored = None
        return True

    def save(self, table: PageTable) -> None:
        """Call it after a pass, before windows slide. While the disk lags, the rest waits for the next call."""
        sequence, progress = table.sequence, table.disk
        num_pages = min(table.num_computed, sequence.num_prompt_tokens) // PAGE_SIZE
        if progress.num_saved >= num_pages or not self._is_valid():
            return
        self._forget_finished_writes()
        while progress.num_saved < num_pages and self._unwritten_bytes < _MAX_UNWRITTEN_BYTES:
            progress.num_saved += 1
            key, used_ns = sequence.key(progress.num_saved * PAGE_SIZE), progress.start_ns
            for each in self._pools:
                self._save(each, key, used_ns - progress.num_saved * _PAGE_AGE_NS)

    def close(self) -> None:
        """Waits for the writes that are under way."""
        self._forget_finished_writes()
        self._writer.shutdown()

    def _needed_keys(self, sequence: TokenSequence, length: int) -> dict[StoredPool, list[bytes]]:
        keys = {each: self._cache.needed_keys(sequence, group, length) for group, each in enumerate(self._groups)}
        return keys | {self._snapshots: [sequence.key(length)]} if self._snapshots and length else keys

    def _read(self, wanted: dict[StoredPool, list[bytes]], deadline: float) -> Literal["done", "late", "damaged"]:
        """Reads at least one entry. The pages are held until the end, so that none evicts another."""
        held = {
            (each, key): each.pool.acquire(key) for each, keys in wanted.items() for key in keys if key in each.pool
        }
        try:
            for each, key in ((each, key) for each, keys in wanted.items() for key in keys if key not in each.pool):
                if (page := each.read(key)) is None:
                    return "damaged"
                held[each, key] = page
                if time.perf_counter() > deadline:
                    return "late"
            return "done"
        finally:
            for (each, _), page in reversed(held.items()):
                each.pool.release(page)

    def _save(self, stored: StoredPool, key: bytes, used_ns: int) -> None:
        name, page = stored.prefix + key, stored.pool.find(key)
        if name in self._writes or stored.store.touch(name, used_ns) or page is None:
            return
        views = stored.views(page)
        if stored.store.may_take(num_bytes := sum(map(len, views))):
            entry = Entry(list(map(stored.backend.read_memory, views)))
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                done = self._writer.submit(stored.store.write, name, entry, used_ns)
                self._writes[name] = _Write(done, num_bytes)
                self._unwritten_bytes += num_bytes

    def _forget_finished_writes(self) -> None:
        if self._process != os.getpid():  # a forked child has none of its parent's threads
            self._writer, self._process = ThreadPoolExecutor(1, "sametoken-disk"), os.getpid()
            self._writes.clear()
        self._writes = {name: write for name, write in self._writes.items() if not write.done.done()}
        self._unwritten_bytes = sum(write.num_bytes for write in self._writes.values())
