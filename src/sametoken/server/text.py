"""The routes for a text model."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import fastapi
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..llm import LLM
from ..protocol.bodies import parse_json, validate
from ..protocol.endpoints import ENDPOINTS
from ..protocol.errors import ApiError
from ..protocol.exchange import Exchange
from .guards import while_connected
from .service import Service, json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def route(path: str, service: Service, llm: LLM) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    body_type, exchange_type = ENDPOINTS[path]

    def prepare(data: bytes) -> Exchange:
        body = validate(body_type, parse_json(data))
        service.check_model(body.model)
        exchange: Exchange = exchange_type(llm, body)
        return exchange

    async def generate(request: fastapi.Request) -> fastapi.Response:
        data = await request.body()
        with service.admit(1):
            exchange = await asyncio.to_thread(prepare, data)
        if exchange.body.stream:
            return _Stream(service, exchange, request)
        with service.admit(len(exchange.requests)):
            await while_connected(request, service.finish(exchange.requests))
        choices, usage = await asyncio.to_thread(exchange.choices), exchange.usage(with_cache=True)
        return json_response(_heading(service, exchange, exchange.whole_kind) | {"choices": choices, "usage": usage})

    return generate


def _heading(service: Service, exchange: Exchange, kind: str) -> dict[str, Any]:
    heading = {"id": f"{exchange.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    return heading | {"model": service.name, "system_fingerprint": service.fingerprint, "seed": exchange.seed}


class _Stream(fastapi.Response):
    """Server-sent events. Starlette's own would notice a client's leaving only at the next token."""

    def __init__(self, service: Service, exchange: Exchange, request: fastapi.Request) -> None:
        super().__init__()
        self._service, self._exchange, self._request = service, exchange, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(len(self._exchange.requests)), contextlib.suppress(ClientDisconnect):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await while_connected(self._request, self._send_events(send))
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _send_events(self, send: Send) -> None:
        exchange, wants_usage = self._exchange, self._exchange.body.stream_options.include_usage
        heading = _heading(self._service, exchange, exchange.chunk_kind) | ({"usage": None} if wants_usage else {})

        async def emit(event: Any) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True}
            )

        try:
            async with contextlib.aclosing(
                self._service.follow(exchange.requests, exchange.snapshot, is_live=True)
            ) as updates:
                async for progress in updates:
                    if choice := exchange.chunk(progress):
                        await emit(heading | {"choices": [choice]})
        except ApiError as error:
            await emit(error.body())
        else:
            if wants_usage:
                await emit(heading | {"choices": [], "usage": exchange.usage(with_cache=True)})
