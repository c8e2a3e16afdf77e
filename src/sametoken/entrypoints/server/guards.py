"""What stands before the routes: the key, the limit on a body's size, and the watch for a client that has left."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from typing import TypeVar

import fastapi
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..openai.errors import ApiError
from .service import json_response

T = TypeVar("T")


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, max_bytes: int, on_status: Callable[[int], None]) -> None:
        self._app, self._api_key, self._max_bytes, self._on_status = app, api_key, max_bytes, on_status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        num_bytes = 0

        async def counted() -> Message:
            nonlocal num_bytes
            message = await receive()
            if (num_bytes := num_bytes + len(message.get("body", b""))) > self._max_bytes:
                raise self._too_large()
            return message

        async def noted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._on_status(message["status"])
            await send(message)

        error = self._refusal(scope)
        return await (json_response(error.body(), error.status) if error else self._app)(scope, counted, noted)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_open = not self._api_key or scope["path"] in ("/health", "/metrics")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), (self._api_key or "").encode())
        if not is_open and not (scheme.lower() == "bearer" and is_right):
            return ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        return self._too_large() if int(headers.get("content-length", 0)) > self._max_bytes else None

    def _too_large(self) -> ApiError:
        return ApiError(f"the body is larger than {self._max_bytes} bytes", status=413, code="request_too_large")


async def while_connected(request: fastapi.Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The body must have been read."""

    async def leaving() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, watch = asyncio.ensure_future(work), asyncio.ensure_future(leaving())
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        watch.cancel()
