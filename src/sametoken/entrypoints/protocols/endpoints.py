"""The table of endpoints that generate text. A new API is a package that translates, and its entries here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import openai
from .errors import ApiError
from .handler import Handler
from .openai.chat import ChatBody, ChatHandler
from .openai.completions import CompletionBody, CompletionHandler
from .openai.responses import ResponsesHandler
from .openai.responses_body import ResponsesBody
from .request import RequestBody


class Api(NamedTuple):
    """What all of an API's routes have in common."""

    error_body: Callable[[ApiError], dict[str, Any]]
    read_key: Callable[[Mapping[str, str]], str]  # from the headers. It is empty if they have none
    stream_type: bytes = b"text/event-stream"


class Endpoint(NamedTuple):
    api: Api
    body: type[RequestBody]
    handler: type[Handler]


OPENAI = Api(openai.error_body, openai.bearer_token)
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDPOINTS = {
    CHAT: Endpoint(OPENAI, ChatBody, ChatHandler),
    COMPLETIONS: Endpoint(OPENAI, CompletionBody, CompletionHandler),
    "/v1/responses": Endpoint(OPENAI, ResponsesBody, ResponsesHandler),
}


def api_of(path: str) -> Api:
    """The server's other routes, and paths that it does not have, answer as OpenAI's API does."""
    return ENDPOINTS[path].api if path in ENDPOINTS else OPENAI
