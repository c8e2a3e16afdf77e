"""Batched speculative decoding that never changes a token.

The names in `__all__` are the public API. Every submodule is private, apart from `hf`, `lm_eval` and `ray`.
"""

from .entrypoints.async_llm import AsyncLLM
from .entrypoints.conversation import Conversation
from .entrypoints.llm import LLM
from .entrypoints.transcriber import Transcriber
from .errors import SametokenError
from .inputs import Prompt, SamplingParams
from .migrations.pickles import accept_old_pickles
from .outputs import Completion, Delta, Notice, Score, Segment, Stats, ToolCall, Transcript, Word
from .version import __version__ as __version__

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "Conversation",
    "Delta",
    "Notice",
    "Prompt",
    "SametokenError",
    "SamplingParams",
    "Score",
    "Segment",
    "Stats",
    "ToolCall",
    "Transcriber",
    "Transcript",
    "Word",
]

accept_old_pickles()
