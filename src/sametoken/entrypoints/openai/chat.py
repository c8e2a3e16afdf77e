"""`/v1/chat/completions`."""

import functools
import hashlib
from collections import Counter
from typing import Any

from ...engine.request import RequestOutput
from ...inputs import SamplingParams
from ...runtime.text import TextEngine
from ...text.dialect import Dialect
from ...text.processor import ChatPrompt
from ...text.thinking import Thinking, thinking_after
from ...text.tools.formats import LLAMA3
from ...text.tools.inlining import described
from ...text.tools.reading import Call
from .errors import ApiError
from .handler import RequestHandler
from .markup import ReplyFormat
from .parsing import ReplyParser
from .protocol import AllowedTools, ChatBody, Message, Tool, parse_json


def render(engine: TextEngine, body: ChatBody) -> tuple[ChatPrompt, Dialect]:
    tools = [] if body.tool_choice == "none" else body.tools
    dialect = engine.text.dialect(None, bool(tools))
    if any(message.tool_calls for message in body.messages) and not dialect.calling.shows_calls:
        raise ApiError("messages have tool_calls, but the chat template has no place for them", param="messages")
    if tools and not dialect.calling.needs.tools_place:
        raise ApiError("tools were given, but the chat template has no place for them", param="tools")
    effort = body.reasoning_effort
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    chat = engine.render_chat(
        list(map(_for_template, body.messages)),
        tools=[tool.model_dump(exclude_unset=True) for tool in tools] or None,
        variables=variables | body.chat_template_kwargs,
        json_schema=_answer_schema(body),
        continue_final_message=body.continue_final_message,
        allow_special_tokens=body.allow_special_tokens,
    )
    return chat, dialect


class ChatHandler(RequestHandler):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def whole_fields(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        return self._prompt_logprobs(outputs[0])

    def _prepare(self) -> None:
        engine, body = self._engine, self.body
        if self._limit == 0:
            raise ApiError("max_tokens must be at least 1", param="max_tokens")
        chat, dialect = render(engine, body)
        text, markup = chat.unescaped(chat.text), dialect.markup
        begun = chat.reply_prefix and chat.unescaped(chat.reply_prefix)
        if begun is None and markup.in_prompt and text.endswith(markup.in_prompt):
            begun = markup.in_prompt
        thinking, prefix = thinking_after(text, markup, dialect.may_think, begun or "")
        self.reply_format = self._reply_format(thinking, dialect)
        engine.inputs.check_may_fit(text)
        prompt = engine.encode(chat.encode())._replace(is_chat=True, reply_prefix=begun and prefix)
        self._add(prompt, self.reply_format, body.top_logprobs, self._limit, False)
        self._parsers = [ReplyParser(self.reply_format, request.reply_prefix) for request in self.requests]
        self._num_calls = Counter[int]()

    def _reply_format(self, thinking: Thinking, dialect: Dialect) -> ReplyFormat:
        choice = self.body.tool_choice
        shown = [] if choice == "none" else [tool.function for tool in self.body.tools]
        chosen = choice.allowed_tools.tools if isinstance(choice, AllowedTools) else [choice]
        names = {tool.function.name for tool in chosen if isinstance(tool, Tool)}
        functions = [each for each in shown if isinstance(choice, str) or each.name in names]
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        must_call = mode not in ("auto", "none")
        if (must_call and not functions) or names - {each.name for each in functions}:
            raise ApiError("tool_choice asks for a tool that is not among tools", param="tool_choice")
        call_format = dialect.calling.call_format if functions else None
        if functions and not call_format and not must_call:
            raise ApiError(
                "this model's way of calling tools is not supported. Make tool_choice 'required', or name a tool",
                param="tools",
            )
        return ReplyFormat(
            thinking=thinking,
            shape=self._shape(),
            functions=functions,
            call_format=call_format or LLAMA3,
            marks=dialect.marks(call_format),
            must_call=must_call,
            may_call_several=self.body.parallel_tool_calls and not isinstance(choice, Tool),
            limits_names=len(functions) < len(shown),
        )

    def _describe(self, index: int, output: RequestOutput) -> dict[str, Any]:
        parts = self._parsers[index].feed(output.text, is_last=bool(output.finish_reason))
        calls = [self._call(index, call) for call in parts.calls]
        delta = {"content": parts.content, "reasoning_content": parts.thinking, "tool_calls": calls}
        delta = {name: value for name, value in delta.items() if value}
        choice: dict[str, Any] = {
            "delta": delta if output.first_index else {"role": "assistant", **delta},
            "logprobs": None,
        }
        if self.body.logprobs or self.body.top_logprobs:
            entries = [
                self._token(token.token_id, token.logprob)
                | {"top_logprobs": [self._token(*pair) for pair in token.top_logprobs.items()]}
                for token in output.tokens
            ]
            choice["logprobs"] = {"content": entries}
        if output.finish_reason == "stop" and self._num_calls[index]:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _as_whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {**choice, "message": {"content": None if "tool_calls" in message else "", **message}}

    @functools.cached_property
    def _prompt_digest(self) -> "hashlib._Hash":
        """A call's id digests a tuple of the prompt and the call. This is its start, which is the same for all."""
        return hashlib.sha256(f"({self.requests[0].token_ids!a}, ".encode())

    def _call(self, choice_index: int, call: Call) -> dict[str, Any]:
        index, self._num_calls[choice_index] = self._num_calls[choice_index], self._num_calls[choice_index] + 1
        digest = self._prompt_digest.copy()
        digest.update(f"{choice_index}, {index}, {call.name!a}, {call.arguments!a})".encode())
        return {"index": index, "id": f"call_{digest.hexdigest()[:24]}", "type": "function", "function": call._asdict()}


def _answer_schema(body: ChatBody) -> dict[str, Any] | None:
    """The JSON schema that the body asks for in any of its ways, with a `response_format`'s own description in it."""
    given = next((value for name, value in body.shapes if name == "json_schema"), None)
    schema: dict[str, Any] | None = given and SamplingParams(json_schema=given).json_schema
    named = body.response_format and body.response_format.json_schema
    if schema is not None and named and named.description not in ("", schema.get("description")):
        return described(schema, named.description)
    return schema


def _for_template(message: Message) -> dict[str, Any]:
    """Templates know no developer, and expect a call's arguments as an object."""
    values = message.model_dump(exclude_unset=True)
    values["role"] = "system" if message.role == "developer" else message.role
    if message.role in ("assistant", "tool"):
        values.setdefault("content", "")
    if not message.tool_calls:
        values.pop("tool_calls", None)
    for function in (call["function"] for call in values.get("tool_calls", ())):
        if isinstance(arguments := function.get("arguments") or "{}", str):
            try:
                function["arguments"] = parse_json(arguments)
            except ApiError as error:
                raise ApiError(f"the arguments of a call to {function['name']}: {error}", param="messages") from None
    return values
