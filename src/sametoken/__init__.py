"""Batched speculative decoding that never changes a token.

The names in `__all__` are the public API. Every submodule is private.
"""

from .conversation import Conversation
from .errors import SametokenError
from .llm import LLM
from .request import Prompt, SamplingParams
from .results import Completion, Delta, Score, Segment, Stats, Transcript
from .transcriber import Transcriber

__all__ = [
    "LLM",
    "Completion",
    "Conversation",
    "Delta",
    "Prompt",
    "SametokenError",
    "SamplingParams",
    "Score",
    "Segment",
    "Stats",
    "Transcriber",
    "Transcript",
]
