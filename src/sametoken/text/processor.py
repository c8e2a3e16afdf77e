"""All of a checkpoint that deals in text: its tokenizer, chat templates, end tokens and grammars."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import ArgumentError
from ..loader.checkpoint import Checkpoint
from ..sampling.grammar import GrammarCompiler
from ..utils import checks
from .answer_schema import with_schema
from .chat import ChatTemplates, checked_messages, with_date_string
from .chat_request import ChatRequest
from .control_tokens import Escaper
from .decoder_prompt import DecoderTokens
from .dialect import Dialect
from .reply_format import ReplyFormat
from .thinking import END_THINK, thinking_after
from .tokenizer import Tokenizer
from .tools.formats import LLAMA3
from .tools.history import Chat

_MAX_TEMPLATES = 32
_MAX_CHECKED_CHARACTERS = 1 << 21


class ChatPrompt(NamedTuple):
    """A rendered conversation."""

    text: str
    reply_prefix: str | None  # the end of the text that a continued message holds, after its thinking if that has ended
    tokenizer: Tokenizer
    escaper: Escaper | None  # set if `text` has the messages' control tokens escaped

    def encode(self, *, is_continuation: bool = False) -> list[int]:
        """The template writes the special tokens, so the tokenizer adds none but its `chat_start`."""
        if self.escaper:
            ids = self.escaper.encode(self.text, is_continuation=is_continuation)
        elif is_continuation:
            ids = self.tokenizer.encode_continuation(self.text)
        else:
            ids = self.tokenizer.encode(self.text, add_special_tokens=False)
        start = self.tokenizer.chat_start
        return ids if is_continuation or ids[: len(start)] == start else start + ids

    @property
    def plain_text(self) -> str:
        """The text as the model reads it, with nothing escaped."""
        return self.escaper.unescape(self.text) if self.escaper else self.text


class TextProcessor:
    def __init__(
        self, checkpoint: Checkpoint, vocab_size: int, tokenizer_mode: str = "auto", chat_template: str | None = None
    ) -> None:
        self.tokenizer, self._vocab_size = Tokenizer(checkpoint, tokenizer_mode), vocab_size
        self._checkpoint, self._mode, self._override = checkpoint, tokenizer_mode, chat_template
        self.templates = ChatTemplates(checkpoint, self.tokenizer.named_tokens, chat_template)
        self.settings = checkpoint.read_json("tokenizer_config.json")
        described = self.settings.get("response_template") if chat_template is None else None
        cached = functools.lru_cache(_MAX_TEMPLATES)  # by a template's source
        self._escaper_of = cached(functools.partial(Escaper, self.tokenizer, self.templates))
        self._dialect_of = cached(functools.partial(Dialect, self.templates, self.tokenizer.added_tokens, described))
        self.generation_config = checkpoint.config.overridden(**checkpoint.read_json("generation_config.json").values)
        self.eos_token_ids = frozenset(
            token for token in self._listed_eos_token_ids(checkpoint) if 0 <= token < vocab_size
        )

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.templates.sources

    @functools.cached_property
    def grammars(self) -> GrammarCompiler:
        vocab_size = max(self._vocab_size, self.tokenizer.vocab_size)
        return GrammarCompiler(self.tokenizer.definition(), vocab_size, self.eos_token_ids)

    @functools.cached_property
    def decoder_tokens(self) -> DecoderTokens:
        """As in transformers, config.json forces tokens only where there is no generation config."""
        config = self._checkpoint.read_json("generation_config.json")
        config = config if config.values else self._checkpoint.config
        start = {"decoder_start_token_id": self._checkpoint.config.get("decoder_start_token_id")}
        return DecoderTokens.read(config.with_defaults(**start), self._vocab_size, self.eos_token_ids)

    def in_mode(self, tokenizer_mode: str) -> "TextProcessor":
        is_same = tokenizer_mode == self._mode
        return self if is_same else TextProcessor(self._checkpoint, self._vocab_size, tokenizer_mode, self._override)

    def escaper(self, template: str | None = None, has_tools: bool = False) -> Escaper:
        source = self.templates.source(template, has_tools) if template is not None or self.has_chat_template else None
        return self._escaper_of(source)

    def dialect(self, template: str | None = None, has_tools: bool = False) -> Dialect:
        return self._dialect_of(self.templates.source(template, has_tools))

    def render_chat(
        self, request: ChatRequest, *, allow_special_tokens: bool = False, verbatim: bool = False
    ) -> ChatPrompt:
        """The keywords are the engine's settings. Unless `verbatim`, the chat is adapted to its template first."""
        messages, variables = checked_messages(request.messages, verbatim=verbatim), request.chat_template_kwargs
        tools = None if request.tools is None else [tool.declaration for tool in request.tools]
        dialect, as_parts = self.dialect(request.chat_template, bool(tools)), False
        if not verbatim:
            messages, variables = with_schema(messages, request.json_schema), with_date_string(variables)
            as_parts = dialect.needs_parts
            with _refusing_deep_nesting():
                tools = tools and list(map(dialect.declarations.adapt, tools))
        is_allowed = allow_special_tokens if request.allow_special_tokens is None else request.allow_special_tokens
        if checks.flag("allow_special_tokens", is_allowed):
            return self._render(request, Chat(messages, tools, variables), as_parts, None)
        escaper = self.escaper(request.chat_template, bool(tools))
        if any(message.get("tool_calls") for message in messages):
            messages = dialect.calling.quirks.with_read_arguments(messages)

        def escaped(in_pieces: bool) -> Chat:
            escape = functools.partial(escaper.escape, in_pieces=in_pieces)
            with _refusing_deep_nesting():
                return Chat([escape(each, each["role"]) for each in messages], escape(tools), escape(variables))

        chat = self._render(request, whole := escaped(in_pieces=False), as_parts, escaper)
        if len(chat.text) < _MAX_CHECKED_CHARACTERS and (pieces := escaped(in_pieces=True)) != whole:
            # A template that cuts or joins strings can put a control token together. Then this has one fewer.
            with contextlib.suppress(ArgumentError):
                other = self._render(request, pieces, as_parts, escaper)
                is_same = other.plain_text == chat.plain_text
                return other if is_same and escaper.count(other.text) < escaper.count(chat.text) else chat
        return chat

    def reply_format(self, request: ChatRequest, prompt: ChatPrompt) -> ReplyFormat:
        """What may follow this request's prompt. Calls in an unknown format are read only if a grammar forces them."""
        dialect, text = self.dialect(request.chat_template, bool(request.tools)), prompt.plain_text
        markup, given = dialect.markup, prompt.reply_prefix
        if given is None and markup.in_prompt and text.endswith(markup.in_prompt):
            given = markup.in_prompt
        thinking, prefix = thinking_after(text, markup, dialect.may_think, given or "")
        shown = [tool for tool in request.tools or () if tool.name]
        functions = [tool for tool in shown if request.allowed_tools is None or tool.name in request.allowed_tools]
        call_format = dialect.calling.call_format if functions else None
        return ReplyFormat(
            thinking=thinking,
            prefix=given and prefix,
            functions=functions if call_format or request.must_call else (),
            call_format=call_format or LLAMA3,
            tags=dialect.tags(call_format),
            must_call=request.must_call,
            may_call_several=request.may_call_several,
            limits_names=len(functions) < len(shown),
        )

    def _render(self, request: ChatRequest, chat: Chat, as_parts: bool, escaper: Escaper | None) -> ChatPrompt:
        """The tags that adapting adds are not escaped, like the template's own."""
        if not chat.is_plain:
            quirks = self.dialect(request.chat_template, bool(chat.tools)).calling.quirks
            chat = quirks.adapt(chat)
        render = functools.partial(
            self.templates.render,
            messages := chat.messages,
            template=request.chat_template,
            variables=chat.variables,
            continue_final_message=request.continue_final_message,
            as_parts=as_parts,
        )
        text = render(tools=chat.tools)
        if chat.tools and not quirks.tools_place and text == render():
            raise ArgumentError("tools were given, but the chat template has no place for them")
        if not request.continue_final_message:
            return ChatPrompt(text, None, self.tokenizer, escaper)
        given = messages[-1]["content"].rpartition(END_THINK)[2] if messages[-1]["role"] == "assistant" else ""
        forms = (given, given.lstrip(), given.rstrip(), given.strip())  # templates trim
        prefix = next((form for form in forms if text.endswith(form)), "")
        return ChatPrompt(text, escaper.unescape(prefix) if escaper else prefix, self.tokenizer, escaper)

    def digest(self) -> bytes:
        described = ascii((sorted(self.templates.sources.items()), sorted(self.eos_token_ids)))
        return hashlib.sha256(described.encode() + self.tokenizer.digest).digest()

    def _listed_eos_token_ids(self, checkpoint: Checkpoint) -> list[int]:
        """Those of the generation config, or failing that of the config, and the tokenizer's own."""
        config = checkpoint.read_json("generation_config.json")
        if config.get("eos_token_id") is None:
            config = checkpoint.config
        if config.get("eos_token_id") is None:
            config = checkpoint.config.section("text_config")
        listed = config.get("eos_token_id", [])
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ids):
            config.refuse(f"eos_token_id must be an id or a list of ids, not {listed!r}")
        own = self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))
        return ids if own is None else [*ids, own]


@contextlib.contextmanager
def _refusing_deep_nesting() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise ArgumentError("the conversation or its tools are nested too deeply") from None
