"""Bounds what clients that do not read their replies can make the server keep."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

from starlette.requests import ClientDisconnect
from starlette.types import Send

MAX_STALL_SECONDS = 120
_CHECK_SECONDS = 0.25


class Reader:
    def __init__(self, readers: "Readers", send: Send, num_unread: Callable[[], int]) -> None:
        self.num_unread = num_unread
        self._readers, self._send = readers, send

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def send(self, data: bytes, *, is_last: bool = False) -> None:
        """Raises `ClientDisconnect` to give up on the client. uvicorn waits before it writes, so it can try again."""
        deadline = time.monotonic() + MAX_STALL_SECONDS
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    return await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
            if time.monotonic() > deadline or self._readers.is_in_excess(self):
                raise ClientDisconnect


class Readers:
    def __init__(self, max_unread_values: int) -> None:
        self._max_unread, self._open = max_unread_values, set[Reader]()

    @contextlib.contextmanager
    def open(self, send: Send, num_unread: Callable[[], int]) -> Iterator[Reader]:
        """If the client leaves or is given up on, the block ends quietly: it is too late for an error."""
        self._open.add(reader := Reader(self, send, num_unread))
        try:
            with contextlib.suppress(ClientDisconnect):
                yield reader
        finally:
            self._open.remove(reader)

    def is_in_excess(self, reader: Reader) -> bool:
        """Whether too much is unread, and more than an even share of it is this reader's."""
        is_large = reader.num_unread() * len(self._open) > self._max_unread
        return is_large and sum(each.num_unread() for each in self._open) > self._max_unread
