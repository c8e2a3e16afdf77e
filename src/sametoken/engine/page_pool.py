"""Who uses which page of one cache group, or which slot for a state, and which prefix each holds. It has no tensors."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is free, in use by one or more sequences, or idle: unused, but kept for the prefix that it holds."""

    def __init__(self, num_pages: int, max_idle: int | None = None) -> None:
        """With `max_idle` idle pages, a new page comes from those, so that prefixes alone take no more memory."""
        self.num_pages, self._max_idle = num_pages, max_idle or num_pages
        self._num_touched = 0  # pages from here up have never been used, so they cost no memory yet
        self._free: list[int] = []
        self._num_users: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest idle first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_by_key

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._num_users)

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def num_to_acquire(self, keys: Iterable[bytes]) -> int:
        """How many of the available pages it takes to hold a page for each key."""
        return sum(self._page_by_key.get(key) not in self._num_users for key in keys)

    def allocate(self) -> int:
        """A page for one user to write. There must be one available."""
        if self._free:
            page = self._free.pop()
        elif self._num_touched < self.num_pages and len(self._idle) < self._max_idle:
            page, self._num_touched = self._num_touched, self._num_touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            self.unpublish(page)
        self._num_users[page] = 1
        return page

    def acquire(self, key: bytes) -> int:
        """The page that was published under this key, with one more user."""
        page = self._page_by_key[key]
        self._idle.pop(page, None)
        self._num_users[page] += 1
        return page

    def share(self, page: int) -> None:
        """One more user for a page that is in use."""
        self._num_users[page] += 1

    def is_shared(self, page: int) -> bool:
        return self._num_users[page] > 1

    def release(self, page: int) -> None:
        self._num_users[page] -= 1
        if self._num_users[page]:
            return
        del self._num_users[page]
        if page in self._key_by_page:
            self._idle[page] = None
        else:
            self._free.append(page)

    def refresh(self, key: bytes) -> None:
        """If the key's page is idle, it counts as having fallen idle just now."""
        if (page := self._page_by_key.get(key, -1)) in self._idle:
            self._idle.move_to_end(page)

    def publish(self, key: bytes, page: int) -> None:
        """Put a page in the prefix cache, unless another already holds the same."""
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def unpublish(self, page: int) -> None:
        del self._page_by_key[self._key_by_page.pop(page)]

    def discard(self, key: bytes) -> None:
        """Free the key's page if it is idle."""
        if (page := self._page_by_key.get(key, -1)) in self._idle:
            del self._idle[page]
            self.unpublish(page)
            self._free.append(page)

    def forget_prefixes(self) -> None:
        self._free += self._idle
        self._idle.clear()
        self._page_by_key.clear()
        self._key_by_page.clear()
