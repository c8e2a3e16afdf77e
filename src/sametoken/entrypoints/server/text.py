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

from ..engines.text import TextEngine
from ..openai import ENDPOINTS
from ..openai.errors import ApiError
from ..openai.handler import RequestHandler
from ..openai.protocol import parse_json, validate
from .guards import while_connected
from .service import Service, json_response

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def route(path: str, service: Service, engine: TextEngine) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    body_type, handler_type = ENDPOINTS[path]

    def prepare(data: bytes) -> RequestHandler:
        body = validate(body_type, parse_json(data))
        service.check_model(body.model)
        handler: RequestHandler = handler_type(engine, body)
        return handler

    async def generate(request: fastapi.Request) -> fastapi.Response:
        data = await request.body()
        with service.admit(1):
            handler = await asyncio.to_thread(prepare, data)
        if handler.body.stream:
            return _Stream(service, handler, request)
        with service.admit(len(handler.requests)):
            outputs = await while_connected(request, service.client.run_async(handler.requests))
        choices, usage = await asyncio.to_thread(handler.choices, outputs), handler.usage(with_cache=True)
        return json_response(_heading(service, handler, handler.whole_kind) | {"choices": choices, "usage": usage})

    return generate


def _heading(service: Service, handler: RequestHandler, kind: str) -> dict[str, Any]:
    heading = {"id": f"{handler.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
    return heading | {"model": service.name, "system_fingerprint": service.fingerprint, "seed": handler.seed}


class _Stream(fastapi.Response):
    """Server-sent events. Starlette's own would notice a client's leaving only at the next token."""

    def __init__(self, service: Service, handler: RequestHandler, request: fastapi.Request) -> None:
        super().__init__()
        self._service, self._handler, self._request = service, handler, request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(len(self._handler.requests)), contextlib.suppress(ClientDisconnect):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await while_connected(self._request, self._send_events(send))
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _send_events(self, send: Send) -> None:
        handler, wants_usage = self._handler, self._handler.body.stream_options.include_usage
        heading = _heading(self._service, handler, handler.chunk_kind) | ({"usage": None} if wants_usage else {})

        async def emit(event: Any) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True}
            )

        try:
            async with contextlib.aclosing(self._service.client.stream_async(handler.requests)) as outputs:
                async for output in outputs:
                    await emit(heading | {"choices": [handler.chunk(output)]})
        except ApiError as error:
            await emit(error.body())
        else:
            if wants_usage:
                await emit(heading | {"choices": [], "usage": handler.usage(with_cache=True)})
