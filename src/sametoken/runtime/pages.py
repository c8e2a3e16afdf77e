"""Who owns which page of the KV cache. No tensors here."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from ..backends.interface import PAGE_SIZE, pages_for
from .sequence import TokenSequence
from .source import Source


@dataclass(eq=False)
class SourcePages:
    pages: list[int]
    num_users: int = 0
    is_written: bool = False


@dataclass(eq=False)
class PageTable:
    """One sequence's place in one model's cache."""

    sequence: TokenSequence
    pages: list[int] = field(default_factory=list)
    num_computed: int = 0  # committed tokens that have their keys and values; later slots may hold anything
    num_published: int = 0  # pages
    source: SourcePages | None = None


class PagePool:
    """A page is free, in use by one or more tables, or idle: unused, but kept for the prefix that it holds.

    Full pages are shared and never written again. A sequence's last, partly filled page is kept when the sequence
    ends, and goes to the first that continues it, alone.

    A source's pages come and go together. They are *parked* while no table uses them and the source may recur.
    """

    def __init__(self, num_pages: int, *, prefix_cache: bool, max_idle: int | None = None) -> None:
        """With `max_idle` idle pages, a new page comes from those, so that prefixes alone take no more memory."""
        self._max_idle = max_idle or num_pages
        self.num_pages = num_pages
        self._prefix_cache = prefix_cache
        self._num_touched = 0  # pages from here up have never been used, so they cost no memory yet
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._sources: dict[Source, SourcePages] = {}
        self._parked: dict[Source, SourcePages] = {}  # the longest parked first

    @property
    def num_available(self) -> int:
        num_parked = sum(len(each.pages) for each in self._parked.values())
        return self.num_pages - self._num_touched + len(self._free) + len(self._idle) + num_parked

    def has_read(self, source: Source) -> bool:
        held = self._sources.get(source) or self._parked.get(source)
        return bool(held and held.is_written)

    def reuse(self, table: PageTable, max_tokens: int) -> None:
        """Start an empty table with the longest cached prefix of at most `max_tokens` tokens."""
        if not self._prefix_cache:
            return
        while table.num_computed + PAGE_SIZE <= max_tokens and self._attach(table, PAGE_SIZE):
            table.num_published += 1
        for count in range(min(PAGE_SIZE - 1, max_tokens - table.num_computed), 0, -1):
            if self._attach(table, count):
                self._unpublish(table.pages[-1])
                break

    def num_cached(self, sequence: TokenSequence) -> int:
        """How many of a sequence's tokens lie in full pages that `reuse` would find."""
        count = 0
        while count + PAGE_SIZE <= len(sequence) and sequence.key(count + PAGE_SIZE) in self._page_by_key:
            count += PAGE_SIZE
        return count

    def reserve(self, table: PageTable, num_tokens: int) -> bool:
        """Give the table room for `num_tokens` in all and for its source, or change nothing and return False."""
        source = None if table.source else table.sequence.source
        num_missing = pages_for(num_tokens) - len(table.pages)
        num_for_source = pages_for(source.length) if source and source not in self._sources else 0
        if num_missing + num_for_source > self.num_available:
            return False
        if source:
            table.source = self._hold(source)
        for _ in range(num_missing):
            table.pages.append(self._take())
            self._users[table.pages[-1]] = 1
        return True

    def trim(self, table: PageTable, num_tokens: int) -> None:
        """Take back the pages that only a rejected draft needed."""
        while len(table.pages) > pages_for(num_tokens):
            del self._users[table.pages[-1]]
            self._free.append(table.pages.pop())

    def publish(self, table: PageTable, num_tokens: int) -> None:
        """Offer the full pages among the first `num_tokens` tokens to other sequences.

        They may be pages that the coming pass computes: in each layer, all rows write before any row attends.
        """
        while (table.num_published + 1) * PAGE_SIZE <= num_tokens:
            table.num_published += 1
            self._publish(table, table.num_published * PAGE_SIZE)

    def release(self, table: PageTable) -> None:
        self.publish(table, table.num_computed)
        if table.num_computed % PAGE_SIZE:
            self._publish(table, table.num_computed)
        for page in reversed(table.pages):  # a prefix outlives its continuations, which are useless without it
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_by_page:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        if table.source and table.sequence.source:
            self._let_go(table.sequence.source)
        table.pages, table.num_computed, table.num_published, table.source = [], 0, 0, None

    def forget_prefixes(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_by_key.clear()
        self._key_by_page.clear()
        self._unpark(list(self._parked))

    def _hold(self, source: Source) -> SourcePages:
        held = self._sources.get(source) or self._parked.pop(source, None)
        if not held:
            self._unpark([each for each in self._parked if not each.may_recur])
            held = SourcePages([self._take() for _ in range(pages_for(source.length))])
        self._sources[source] = held
        held.num_users += 1
        return held

    def _let_go(self, source: Source) -> None:
        held = self._sources[source]
        held.num_users -= 1
        if not held.num_users:
            self._parked[source] = self._sources.pop(source)
            if not source.may_recur or not held.is_written:
                self._unpark([source])

    def _unpark(self, sources: list[Source]) -> None:
        for source in sources:
            self._free += reversed(self._parked.pop(source).pages)

    def _attach(self, table: PageTable, count: int) -> bool:
        page = self._page_by_key.get(table.sequence.key(table.num_computed + count))
        if page is None:
            return False
        self._idle.pop(page, None)
        self._users[page] += 1
        table.pages.append(page)
        table.num_computed += count
        return True

    def _publish(self, table: PageTable, num_tokens: int) -> None:
        if self._prefix_cache and (key := table.sequence.key(num_tokens)) not in self._page_by_key:
            page = table.pages[pages_for(num_tokens) - 1]
            self._page_by_key[key], self._key_by_page[page] = page, key

    def _unpublish(self, page: int) -> None:
        del self._page_by_key[self._key_by_page.pop(page)]

    def _take(self) -> int:
        if not self._free and not self._idle and self._num_touched == self.num_pages:
            self._unpark([next(iter(self._parked))])
        if self._free:
            return self._free.pop()
        if self._num_touched < self.num_pages and len(self._idle) < self._max_idle:
            self._num_touched += 1
            return self._num_touched - 1
        page, _ = self._idle.popitem(last=False)
        self._unpublish(page)
        return page
