"""The text endpoints, by path."""

from typing import Any

from .bodies import Body, ChatBody, CompletionBody
from .chat import Chat
from .completions import Completions

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDPOINTS: dict[str, tuple[type[Body], Any]] = {CHAT: (ChatBody, Chat), COMPLETIONS: (CompletionBody, Completions)}
