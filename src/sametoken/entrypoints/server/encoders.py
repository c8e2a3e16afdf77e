"""Turns a request's outputs into the bytes of a whole reply, or of server-sent events."""

import json
import time
import uuid
from collections.abc import Iterable
from typing import Any, Protocol

from ...engine.request import RequestOutput
from ..openai.chat import ChatHandler
from ..openai.errors import ApiError
from ..openai.handler import RequestHandler
from ..openai.responses import Event, ResponseBuilder
from ..openai.responses_protocol import ResponsesBody
from .dates import today_field
from .service import Service
from .workers import SMALL_BYTES, json_pieces


class Encoder(Protocol):
    handler: RequestHandler
    end_of_stream: bytes

    def whole(self, outputs: list[RequestOutput]) -> Iterable[str]: ...

    def first_events(self) -> bytes: ...

    def events(self, output: RequestOutput) -> bytes: ...

    def last_events(self, error: ApiError | None) -> bytes: ...


def in_blocks(pieces: Iterable[str]) -> list[bytes]:
    blocks = [bytearray()]
    for text in pieces:
        blocks += [bytearray()] if len(blocks[-1]) > SMALL_BYTES else []
        blocks[-1] += text.encode()
    return list(map(bytes, blocks))


class ChoicesEncoder(Encoder):
    """For chats and completions."""

    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, service: Service, handler: RequestHandler) -> None:
        self.handler, self._options = handler, handler.body.stream_options
        kind = handler.chunk_kind if handler.body.stream else handler.whole_kind
        heading = {"id": f"{handler.id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}
        self._opening = json.dumps(heading | _origin(service, handler))[:-1]

    def whole(self, outputs: list[RequestOutput]) -> Iterable[str]:
        """One choice at a time, which takes far more memory as objects than as text."""
        yield f'{self._opening}, "choices": ['
        for index, output in enumerate(outputs):
            yield ", " if index else ""
            yield from json_pieces(self.handler.choices([output])[0])
        pieces = json_pieces({"usage": self.handler.usage(with_cache=True), **self.handler.whole_fields(outputs)})
        yield "], " + next(pieces).removeprefix("{")
        yield from pieces

    def first_events(self) -> bytes:
        return b""

    def events(self, output: RequestOutput) -> bytes:
        choice = "".join(json_pieces(self.handler.chunk(output)))
        return self._chunk(choice, has_usage=self._options.continuous_usage_stats)

    def last_events(self, error: ApiError | None) -> bytes:
        if error:
            return f"data: {json.dumps(error.body())}\n\n".encode()
        return self._chunk("", has_usage=True) if self._options.include_usage else b""

    def _chunk(self, choice: str, *, has_usage: bool) -> bytes:
        usage = json.dumps(self.handler.usage(with_cache=True)) if has_usage else "null"
        field = f', "usage": {usage}' if has_usage or self._options.include_usage else ""
        return f'data: {self._opening}{field}, "choices": [{choice}]}}\n\n'.encode()


class ResponseEncoder(Encoder):
    end_of_stream = b""

    def __init__(self, service: Service, handler: ChatHandler, body: ResponsesBody) -> None:
        self.handler = handler
        self._builder = ResponseBuilder(body, handler, {"created_at": int(time.time()), **_origin(service, handler)})

    def whole(self, outputs: list[RequestOutput]) -> Iterable[str]:
        *_, last = self._builder.add(*outputs)
        return json_pieces(last["response"])

    def first_events(self) -> bytes:
        return _named(self._builder.start())

    def events(self, output: RequestOutput) -> bytes:
        return _named(self._builder.add(output))

    def last_events(self, error: ApiError | None) -> bytes:
        return _named([self._builder.fail(error)] if error else [])


def _origin(service: Service, handler: RequestHandler) -> dict[str, Any]:
    drawn = {"seed": handler.seed, **today_field(handler.body)}
    return {"model": service.name, "system_fingerprint": service.fingerprint, **drawn}


def _named(events: Iterable[Event]) -> bytes:
    return "".join(f"event: {each['type']}\ndata: {''.join(json_pieces(each))}\n\n" for each in events).encode()
