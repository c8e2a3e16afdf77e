"""Batched speculative decoding that never changes a token.

The names in `__all__` are the public API. Every submodule is private, apart from `hf`, `lm_eval` and `ray`.
"""

import sys

from . import inputs, outputs
from .entrypoints.async_llm import AsyncLLM
from .entrypoints.conversation import Conversation
from .entrypoints.llm import LLM
from .entrypoints.transcriber import Transcriber
from .errors import SametokenError
from .inputs import Prompt, SamplingParams
from .outputs import Completion, Delta, Notice, Score, Segment, Stats, Transcript, Word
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
    "Transcriber",
    "Transcript",
    "Word",
]

# Pickles that the first release wrote name these modules.
sys.modules.update({f"{__name__}.request": inputs, f"{__name__}.results": outputs})
