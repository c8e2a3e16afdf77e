"""OpenAI's text endpoints without the HTTP: from a body to the engine's requests, and back. Jobs use them too."""

from typing import Any

from .chat import ChatHandler
from .completions import CompletionHandler
from .protocol import Body, ChatBody, CompletionBody

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDPOINTS: dict[str, tuple[type[Body], Any]] = {
    CHAT: (ChatBody, ChatHandler),
    COMPLETIONS: (CompletionBody, CompletionHandler),
}
