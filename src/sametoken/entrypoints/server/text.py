"""The routes for a text model."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import fastapi
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...engine.client import Collector
from ...engine.request import RequestOutput
from ...runtime.text import TextEngine
from ..openai import CHAT, ENDPOINTS
from ..openai.errors import ApiError
from ..openai.protocol import Body, check_json_size, parse_json, validate
from ..openai.responses_protocol import ResponsesBody
from .dates import set_today
from .encoders import ChoicesEncoder, Encoder, ResponseEncoder, in_blocks
from .guards import while_connected
from .readers import Reader
from .service import STREAM_HEADERS, Service
from .workers import SMALL_BYTES, SMALL_VALUES, Lane

T = TypeVar("T")

RESPONSES = "/v1/responses"
_INLINE_VALUES = 64


def route(path: str, service: Service, engine: TextEngine) -> Callable[[fastapi.Request], Awaitable[fastapi.Response]]:
    def parse(data: bytes) -> tuple[Body, ResponsesBody | None]:
        check_json_size(data)
        asked = ResponsesBody.read(parse_json(data)) if path == RESPONSES else None
        body = (
            asked.as_chat(verbatim=engine.config.verbatim_chat)
            if asked
            else validate(ENDPOINTS[path][0], parse_json(data))
        )
        service.check_model(body.model)
        set_today(body)
        return body, asked

    def handle(body: Body, asked: ResponsesBody | None) -> Encoder:
        handler = ENDPOINTS[CHAT if asked else path][1](engine, body, max_reply_values=service.max_reply_values)
        return ResponseEncoder(service, handler, asked) if asked else ChoicesEncoder(service, handler)

    def prepare(data: bytes) -> Encoder | tuple[Body, ResponsesBody | None]:
        body, asked = parse(data)
        return (body, asked) if body.has_grammar else handle(body, asked)

    async def prepare_in_lanes(data: bytes) -> Encoder:
        is_small = len(data) <= SMALL_BYTES
        prepared = await service.workers.run("small" if is_small else "large", prepare, data)
        if not isinstance(prepared, tuple):
            return prepared
        return await service.workers.run("grammar" if is_small else "large grammar", handle, *prepared)

    async def generate(request: fastapi.Request) -> fastapi.Response:
        data = await request.body()
        with service.admit():
            encoder = await while_connected(request, prepare_in_lanes(data))
        return (_Stream if encoder.handler.body.stream else _Whole)(service, encoder, request)

    return generate


class _Reply(fastapi.Response):
    """It runs the requests as it is sent. Starlette's own would notice a client's leaving only at the next token."""

    def __init__(self, service: Service, encoder: Encoder, request: fastapi.Request) -> None:
        super().__init__()
        self._service, self._encoder, self._handler, self._request = service, encoder, encoder.handler, request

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
        return await self._in_lane(lambda each: in_blocks(self._encoder.whole(each)), outputs), num_values


class _Stream(_Reply):
    """Server-sent events."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with (
            self._service.admit(self._handler.requests),
            Collector(self._service.client, stream=True) as collector,
            self._service.readers.open(send, lambda: collector.num_unread_values) as reader,
            contextlib.suppress(ClientDisconnect),
        ):
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            await while_connected(self._request, self._send_events(collector, reader))
            collector.close()
            await reader.send(self._encoder.end_of_stream, is_last=True)

    async def _send_events(self, collector: Collector, reader: Reader) -> None:
        encoder = self._encoder

        def encode(outputs: list[RequestOutput]) -> tuple[bytes, ApiError | None]:
            events = []
            try:
                for output in outputs:
                    events.append(encoder.events(output))
            except ApiError as error:
                return b"".join(events), error
            return b"".join(events), None

        collector.add(self._handler.requests)
        await reader.send(encoder.first_events())
        error = None
        while collector.num_unfinished and not error:
            outputs = await collector.get_async()
            # A step's few tokens take less time to encode than to hand to a thread. A response's end repeats them all.
            is_whole = isinstance(encoder, ResponseEncoder) and not collector.num_unfinished
            is_few = self._size(outputs) <= _INLINE_VALUES and not is_whole
            data, error = encode(outputs) if is_few else await self._in_lane(encode, outputs)
            await reader.send(data)
            await asyncio.sleep(0)  # with outputs waiting, nothing above lets other tasks run
        await reader.send(encoder.last_events(error))
