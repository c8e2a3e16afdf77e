"""Constrains an output to a grammar, through llguidance."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..backends.sampling import SamplingMetadata
from ..errors import ArgumentError
from .grammar_budget import excess_of
from .logits_processor import LogitsProcessor, LogitsRow

# With free white space, a weak model writes line breaks until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# A `oneOf` that llguidance cannot prove disjoint counts as `anyOf`, and the check of the output decides.
_JSON_OPTIONS = {"coerce_one_of": True}
_RULE_START, _FREE_RULE_START = (
    f"%json {json.dumps({'x-guidance': style | _JSON_OPTIONS})[:-1]}"
    for style in (_JSON_STYLE, {"whitespace_flexible": True})
)
_CACHED_GRAMMARS = 8
SCHEMA = "JSON schema"
BY_CHARACTERS = "// Each character is a lexeme."
"""It marks a grammar whose parser does the lexer's work too, and so needs more items than llguidance allows."""
_MAX_ROW_ITEMS, _MAX_STEP_ITEMS = 20_000, 500_000  # for such a grammar: ten times the usual
_ENFORCED_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HEX = "[0-9a-f]"
FORMAT_PATTERNS = {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)
}
_DATA_KEYWORDS, _NAMING_KEYWORDS = ("const", "enum"), ("properties", "patternProperties", "$defs", "definitions")
_EXCLUSIVE_BOUNDS = (
    ("exclusiveMinimum", ("maximum", "exclusiveMaximum"), 1),
    ("exclusiveMaximum", ("minimum", "exclusiveMinimum"), -1),
)
_NUDGE, _MAX_TIGHTENED = 1e-9, 1e6  # so that their sum is exact enough


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a rule, in llguidance's Lark syntax."""
    tightened = _enforceable(json.loads(json.dumps(schema), object_hook=_tightened))
    return f"%json {json.dumps({'x-guidance': _JSON_STYLE | _JSON_OPTIONS, **tightened})}"


def regex_terminal(pattern: str) -> str:
    """As in JSON schemas, `\\d` and `\\w` are ASCII."""
    import llguidance

    _check_unicode(pattern, "regex")
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _check_unicode(text: str, noun: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"the {noun} is not valid Unicode: it has a lone surrogate") from None


def _enforceable(schema: Any) -> Any:
    """Other formats only describe a string. Pydantic needs a union's tag even where it has a default."""
    if isinstance(schema, list):
        return list(map(_enforceable, schema))
    if not isinstance(schema, dict):
        return schema
    for key, value in schema.items():
        if key in _NAMING_KEYWORDS and isinstance(value, dict):
            schema[key] = {name: _enforceable(each) for name, each in value.items()}
        elif key not in _DATA_KEYWORDS:
            schema[key] = _enforceable(value)
    if isinstance(name := schema.get("format"), str) and name not in _ENFORCED_FORMATS:
        del schema["format"]
        schema |= {"pattern": FORMAT_PATTERNS[name]} if name in FORMAT_PATTERNS and "pattern" not in schema else {}
    tag = schema["discriminator"].get("propertyName") if isinstance(schema.get("discriminator"), dict) else None
    if isinstance(tag, str) and "oneOf" in schema:
        schema.setdefault("required", [tag])
    return schema


def _tightened(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance admits a whole number that is an exclusive bound, if the other bound has the same whole part."""
    for key, others, sign in _EXCLUSIVE_BOUNDS:
        bound: Any = schema.get(key)
        if type(bound) in (int, float) and 0 <= sign * bound < _MAX_TIGHTENED and not bound % 1:
            spans = (sign * (schema[each] - bound) for each in others if type(schema.get(each)) in (int, float))
            schema[key] = bound + sign * _NUDGE if any(_NUDGE < span < 1 for span in spans) else bound
    return schema


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        """`vocab_size` is the larger of the tokenizer's and the model's."""
        import llguidance

        self._new_matcher = functools.partial(llguidance.LLMatcher, log_level=0)
        self._character_limits = llguidance.LLParserLimits(
            max_items_in_row=_MAX_ROW_ITEMS, step_max_items=_MAX_STEP_ITEMS
        )
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, vocab_size, sorted(eos_token_ids) or None)
        except ValueError as error:
            raise ArgumentError(f"the model's tokenizer does not support structured output: {error}") from None
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def special_token(self, token_id: int | None) -> str | None:
        """How a grammar names this token, if no text in a grammar can match it."""
        return f"<[{token_id}]>" if token_id is not None and self._tokenizer.is_special_token(token_id) else None

    def fault(self, grammar: str, *, is_kept: bool) -> str | None:
        """Why the grammar cannot be compiled, if it cannot. One that is only being tried need not be kept."""
        try:
            grammar.encode()
        except UnicodeEncodeError:
            return "it is not valid Unicode: it has a lone surrogate"
        matcher = self._compiled(grammar) if is_kept else self._compile(grammar)
        return matcher if isinstance(matcher, str) else None

    def compile(
        self, grammar: str, count: int, prefix: Sequence[int] = (), noun: str = SCHEMA
    ) -> list["GrammarLogitsProcessor"] | None:
        """Processors for what follows `prefix`, or None if no text of the grammar starts with it."""
        _check_unicode(grammar, noun)
        # Whoever wrote the prefix may have laid it out on several lines.
        for each in (grammar, grammar.replace(_RULE_START, _FREE_RULE_START)):
            if isinstance(matcher := self._compiled(each), str):
                raise ArgumentError(f"the {noun} is not supported: {matcher}")
            if not prefix or self._consume(matcher := matcher.deep_copy(), prefix):
                return [GrammarLogitsProcessor(matcher, self._tokenizer, noun) for _ in range(count)]
        return None

    def _consume(self, matcher: Any, prefix: Sequence[int]) -> bool:
        """Whether the grammar takes the prefix. A special token that it does not name counts as the text it spells."""
        tokenizer = self._tokenizer
        for token_id in prefix:
            is_text = tokenizer.is_special_token(token_id) and not matcher.validate_tokens([token_id])
            tokens = tokenizer.greedy_tokenize(tokenizer.decode_str([token_id])) if is_text else [token_id]
            if not matcher.consume_tokens(tokens):
                return False
        return True

    def _compile(self, grammar: str) -> Any:
        """A matcher that is only ever copied, or why there is none."""
        if excess := excess_of(grammar):
            return excess
        limits = self._character_limits if BY_CHARACTERS in grammar else None
        matcher = self._new_matcher(self._tokenizer, grammar, limits=limits)
        (probe := matcher.deep_copy()).compute_bitmask()
        return _summary(probe.get_error()) if probe.is_error() else matcher


class GrammarLogitsProcessor(LogitsProcessor):
    def __init__(self, start: Any, tokenizer: Any, noun: str) -> None:
        self._start, self._tokenizer, self._noun = start, tokenizer, noun

    @functools.cached_property
    def _matcher(self) -> Any:
        """With tables of its own, so that what one request has explored never moves another's limits."""
        return self._start.deep_copy()

    def fork(self) -> LogitsProcessor:
        return GrammarLogitsProcessor(self._matcher, self._tokenizer, self._noun)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        is_allowed = np.unpackbits(mask, count=logits.vocab_size, bitorder="little").view(bool)
        if self._matcher.is_error():
            self.error, is_allowed[:] = f"the {self._noun} cannot be followed: {_summary(self._matcher.get_error())}", 0
        elif np.count_nonzero(is_allowed) == 1:
            self._spell_forced_text(is_allowed)
        return metadata._replace(allowed=is_allowed)

    def _spell_forced_text(self, is_allowed: np.ndarray) -> None:
        """Where only one text can follow, llguidance allows only the token that the tokenizer starts it with.

        The grammar rejects that token if the text spells a special one, or if the tokenizer normalises the text.
        The longest ordinary token that starts the text then takes its place.
        """
        forced = int(is_allowed.argmax())
        if not self._matcher.validate_tokens([forced]) and (text := self._matcher.compute_ff_bytes()):
            is_allowed[forced] = False
            is_allowed[self._tokenizer.greedy_tokenize(text.decode(errors="replace"))[:1]] = True

    def commit(self, token_id: int) -> bool:
        is_last = bool(self._matcher.consume_token(token_id) and self._matcher.is_stopped())
        if is_last:
            del self._matcher  # the request is kept until its caller has read all its outputs
        return is_last


def _summary(message: str) -> str:
    """Without the excerpt of the grammar that follows. A regex's fault comes after its excerpt."""
    if message.startswith("NoExtension"):
        return "no text fits it"
    cause = re.search(r"^error: (.*)", message, re.MULTILINE) if "regex parse error" in message else None
    return (cause[1] if cause else message.partition("\n")[0])[:300]
