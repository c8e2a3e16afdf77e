"""`/v1/chat/completions`."""

import hashlib
from collections import Counter
from typing import Any

from ...engine.request import RequestOutput
from ...text.thinking import Thinking, thinking_after
from .errors import ApiError
from .handler import RequestHandler
from .markup import ReplyFormat, call_style
from .parsing import Call, ReplyParser
from .protocol import ChatBody, Message, Tool, parse_json


class ChatHandler(RequestHandler):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def _prepare(self) -> None:
        engine, body = self._engine, self.body
        if self._limit == 0:
            raise ApiError("max_tokens must be at least 1", param="max_tokens")
        tools, templates = [] if body.tool_choice == "none" else body.tools, engine.text.templates
        template = templates.source(None, bool(tools))
        if any(message.tool_calls for message in body.messages) and "tool_calls" not in template:
            raise ApiError("messages have tool_calls, but the chat template has no place for them", param="messages")
        if tools and "tools" not in template:
            raise ApiError("tools were given, but the chat template has no place for them", param="tools")
        chat = engine.render_chat(
            list(map(_for_template, body.messages)),
            tools=[tool.model_dump(exclude_unset=True) for tool in tools] or None,
            variables=body.chat_template_kwargs,
            continue_final_message=body.continue_final_message,
            allow_special_tokens=body.allow_special_tokens,
        )
        text = chat.unescaped(chat.text)
        thinking, prefix = thinking_after(text, template, chat.unescaped(chat.reply_prefix or ""))
        reply_format = self._reply_format(tools, thinking, template)
        self._check_may_fit(text)
        prompt = engine.encode(chat.encode())._replace(is_chat=True, reply_prefix=chat.reply_prefix and prefix)
        self._add(prompt, reply_format, body.top_logprobs, self._limit, False)
        self._parsers = [ReplyParser(reply_format, request.reply_prefix) for request in self.requests]
        self._num_calls = Counter[int]()

    def _reply_format(self, tools: list[Tool], thinking: Thinking, template: str) -> ReplyFormat:
        choice, style = self.body.tool_choice, call_style(template)
        named = choice.function.name if isinstance(choice, Tool) else None
        functions = [tool.function for tool in tools if named in (None, tool.function.name)]
        must_call = named is not None or choice == "required"
        if must_call and not functions:
            raise ApiError("tool_choice asks for a tool that is not among tools", param="tool_choice")
        if functions and not style and not must_call:
            raise ApiError(
                "this model's way of calling tools is not supported. Make tool_choice 'required', or name a tool",
                param="tools",
            )
        return ReplyFormat(
            thinking=thinking,
            schema=self._schema(),
            functions=functions,
            style=style or "bare",
            must_call=must_call,
            may_call_several=self.body.parallel_tool_calls and named is None,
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

    def _call(self, choice_index: int, call: Call) -> dict[str, Any]:
        index, self._num_calls[choice_index] = self._num_calls[choice_index], self._num_calls[choice_index] + 1
        digest = hashlib.sha256(ascii((self.requests[choice_index].token_ids, choice_index, index, *call)).encode())
        return {"index": index, "id": f"call_{digest.hexdigest()[:24]}", "type": "function", "function": call._asdict()}


def _for_template(message: Message) -> dict[str, Any]:
    """Templates know no developer, and expect a call's arguments as an object."""
    values = message.model_dump(exclude_unset=True)
    values["role"] = "system" if message.role == "developer" else message.role
    if message.role == "assistant":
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
