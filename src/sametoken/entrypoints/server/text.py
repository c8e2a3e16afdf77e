"""The routes for a text model."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import fastapi
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...engine.client import Collector
from ...engine.request import RequestOutput
from ..engines.text import TextEngine
from ..openai import ENDPOINTS
from ..openai.errors import ApiError
from ..openai.handler import RequestHandler
from ..openai.protocol import Body, check_json_size, parse_json, validate
from .guards import while_connected
from .readers import Reader
from .service import Service
from .workers import SMALL_BYTES, SMALL_VALUES, Lane, json_pieces

T = TypeVar("T")

_INLINE_VALUES = 64
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def route(path: str, service: Service, engine: TextEngine) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    body_type, handler_type = ENDPOINTS[path]

    def parse(data: bytes) -> Body:
        check_json_size(data)
        body = validate(body_type, parse_json(data))
        service.check_model(body.model)
        return body

    def handle(body: Body) -> RequestHandler:
        handler: RequestHandler = handler_type(engine, body, max_reply_values=service.max_reply_values)
        return handler

    def prepare(data: bytes) -> Body | RequestHandler:
        return body if (body := parse(data)).has_grammar else handle(body)

    async def prepare_in_lanes(data: bytes) -> RequestHandler:
        is_small = len(data) <= SMALL_BYTES
        prepared = await service.workers.run("small" if is_small else "large", prepare, data)
        if isinstance(prepared, RequestHandler):
            return prepared
        return await service.workers.run("grammar" if is_small else "large grammar", handle, prepared)

    async def generate(request: fastapi.Request) -> fastapi.Response:
        data = await request.body()
        with service.admit():
            handler = await while_connected(request, prepare_in_lanes(data))
        return (_Stream if handler.body.stream else _Whole)(service, handler, request)

    return generate


class _Reply(fastapi.Response):
    """It runs the requests as it is sent. Starlette's own would notice a client's leaving only at the next token."""

    def __init__(self, service: Service, handler: RequestHandler, request: fastapi.Request) -> None:
        super().__init__()
        self._service, self._handler, self._request = service, handler, request

    def _heading(self, kind: str) -> dict[str, Any]:
        service, handler = self._service, self._handler
        heading = {"id": f"{handler.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        return heading | {"model": service.name, "system_fingerprint": service.fingerprint, "seed": handler.seed}

    def _size(self, outputs: Sequence[RequestOutput]) -> int:
        first = sum(len(output.request.prompt_token_ids) for output in outputs if not output.first_index)
        return sum(output.num_values for output in outputs) + first * self._handler.repeats_prompt

    async def _in_lane(self, encode: Callable[[list[RequestOutput]], T], outputs: list[RequestOutput]) -> T:
        lane: Lane = "small" if self._size(outputs) <= SMALL_VALUES else "large"
        return await self._service.workers.run(lane, encode, outputs)


class _Whole(_Reply):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit(self._handler.requests):
            pieces, num_values = await while_connected(self._request, self._build())
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
        with self._service.readers.open(send, lambda: num_values) as reader, contextlib.suppress(ClientDisconnect):
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            for piece in pieces:
                await reader.send(piece)
            await reader.send(b"", is_last=True)

    async def _build(self) -> tuple[list[bytes], int]:
        num_values = 0

        def count(output: RequestOutput) -> None:
            nonlocal num_values
            num_values += output.num_values
            self._handler.check_reply_size(num_values)

        outputs = await self._service.client.run_async(self._handler.requests, count)
        return await self._in_lane(self._encode, outputs), num_values

    def _encode(self, outputs: list[RequestOutput]) -> list[bytes]:
        """One choice at a time, which takes far more memory as objects than as text."""
        handler = self._handler
        pieces = [bytearray(f'{json.dumps(self._heading(handler.whole_kind))[:-1]}, "choices": ['.encode())]
        for index, output in enumerate(outputs):
            pieces[-1] += b", " if index else b""
            for text in json_pieces(handler.choices([output])[0]):
                pieces += [bytearray()] if len(pieces[-1]) > SMALL_BYTES else []
                pieces[-1] += text.encode()
        pieces[-1] += f'], "usage": {json.dumps(handler.usage(with_cache=True))}}}'.encode()
        return list(map(bytes, pieces))


class _Stream(_Reply):
    """Server-sent events."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with (
            self._service.admit(self._handler.requests),
            Collector(self._service.client, stream=True) as collector,
            self._service.readers.open(send, lambda: collector.num_unread_values) as reader,
            contextlib.suppress(ClientDisconnect),
        ):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await while_connected(self._request, self._send_events(collector, reader))
            collector.close()
            await reader.send(b"data: [DONE]\n\n", is_last=True)

    async def _send_events(self, collector: Collector, reader: Reader) -> None:
        handler, wants_usage = self._handler, self._handler.body.stream_options.include_usage
        heading = self._heading(handler.chunk_kind) | ({"usage": None} if wants_usage else {})

        def encode(outputs: list[RequestOutput]) -> tuple[bytes, bool]:
            """The events, and whether the last is an error."""
            events = []
            try:
                for output in outputs:
                    choice = "".join(json_pieces(handler.chunk(output)))
                    events.append(f'data: {opening}, "choices": [{choice}]}}\n\n'.encode())
            except ApiError as error:
                return b"".join([*events, _event(error.body())]), True
            return b"".join(events), False

        opening = json.dumps(heading)[:-1]
        collector.add(handler.requests)
        while collector.num_unfinished:
            outputs = await collector.get_async()
            # A step's few tokens take less time to encode than to hand to a thread.
            is_few = self._size(outputs) <= _INLINE_VALUES
            data, has_failed = encode(outputs) if is_few else await self._in_lane(encode, outputs)
            await reader.send(data)
            if has_failed:
                return
            await asyncio.sleep(0)  # with outputs waiting, nothing above lets other tasks run
        if wants_usage:
            await reader.send(_event(heading | {"choices": [], "usage": handler.usage(with_cache=True)}))


def _event(body: Any) -> bytes:
    return f"data: {json.dumps(body)}\n\n".encode()
