"""Constrains an output to a grammar, through llguidance."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backends.sampling import SamplingMetadata
from ..errors import ArgumentError
from .logits_processor import LogitsProcessor, LogitsRow

# With free white space, a weak model writes line breaks until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a rule, in llguidance's Lark syntax."""
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE, **schema})}"


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        import llguidance

        self._new_matcher = functools.partial(llguidance.LLMatcher, log_level=0)
        try:
            whole = llguidance.LLTokenizer(tokenizer_json, eos_token=sorted(eos_token_ids) or None)
            if whole.vocab_size < vocab_size:
                whole = llguidance.LLTokenizer(tokenizer_json, vocab_size, sorted(eos_token_ids) or None)
        except ValueError as error:
            raise ArgumentError(f"the model's tokenizer does not support structured output: {error}") from None
        self._tokenizer = whole

    def special_token(self, token_id: int | None) -> str | None:
        """How a grammar names this token, if no text in a grammar can match it."""
        return f"<[{token_id}]>" if token_id is not None and self._tokenizer.is_special_token(token_id) else None

    def compile(self, grammar: str, count: int) -> list["GrammarLogitsProcessor"]:
        """Each has its own tables, so that what one request has explored never moves another's limits."""
        matcher = self._new_matcher(self._tokenizer, grammar)
        (probe := matcher.deep_copy()).compute_bitmask()
        if probe.is_error():
            raise ArgumentError(f"the JSON schema is not supported: {_summary(probe.get_error())}")
        return [GrammarLogitsProcessor(matcher.deep_copy()) for _ in range(count)]


class GrammarLogitsProcessor(LogitsProcessor):
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        is_allowed = np.unpackbits(mask, count=logits.vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error():
            self.error, is_allowed[:] = f"the JSON schema cannot be followed: {_summary(self._matcher.get_error())}", 0
        return metadata._replace(allowed=is_allowed)

    def commit(self, token_id: int) -> bool:
        return bool(self._matcher.consume_token(token_id) and self._matcher.is_stopped())


def _summary(message: str) -> str:
    """Without the excerpt of the grammar that follows."""
    return message.partition("\n")[0][:300]
