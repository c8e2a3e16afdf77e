"""`/v1/chat/completions`."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ....engine.request_output import RequestOutput
from ....outputs import ToolCall
from ....text.chat_request import NO_PARAMETERS, ChatDelta, ChatRequest, Tool
from ....text.tools.inlining import described
from ..errors import ApiError
from ..json_text import parse_json
from ..request import ApiRequest
from ..validation import FAST, OpenModel, StrictModel
from .bodies import MAX_CHOICES, Body, Top
from .choices import ChoicesHandler

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(StrictModel):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = NO_PARAMETERS
    strict: bool = False


class ChatTool(StrictModel):
    type: Literal["function"]
    function: Function


class ToolList(StrictModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChatTool], Field(min_length=1, max_length=MAX_CHOICES), FAST]


class AllowedTools(StrictModel):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class CalledFunction(OpenModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class MessageCall(OpenModel):
    function: CalledFunction


class Message(OpenModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], FAST] | None = None
    tool_calls: Annotated[list[MessageCall], FAST] = []
    function_call: None = None  # the form before `tool_calls`, which no template would show


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1), FAST]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Annotated[list[ChatTool], Field(max_length=MAX_CHOICES), FAST] = []
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    modalities: Annotated[list[Literal["text"]], FAST] = ["text"]
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    allow_special_tokens: bool | None = None

    def translate(self, *, verbatim: bool) -> ApiRequest:
        request, choice = self._request(self.top_logprobs, None), self.tool_choice
        if not request.generates:
            raise ApiError("max_tokens must be at least 1", param="max_tokens")
        schema, named = request.params.json_schema, self.response_format and self.response_format.json_schema
        if schema is not None and named and named.description not in ("", schema.get("description")):
            schema = described(schema, named.description)
        effort, allowed = self.reasoning_effort, choice.allowed_tools if isinstance(choice, AllowedTools) else None
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        chosen = allowed.tools if allowed else [choice] if isinstance(choice, ChatTool) else None
        chat = ChatRequest(
            messages=list(map(_for_template, self.messages)),
            json_schema=schema,
            tools=[Tool.of(tool.model_dump(exclude_unset=True)) for tool in self.tools if choice != "none"] or None,
            allowed_tools={tool.function.name for tool in chosen} if chosen else None,
            must_call=(allowed.mode if allowed else choice) not in ("auto", "none"),
            may_call_several=self.parallel_tool_calls and not isinstance(choice, ChatTool),
            chat_template_kwargs=variables | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            allow_special_tokens=self.allow_special_tokens,
        )
        return replace(request, chat=chat)


class ChatHandler(ChoicesHandler):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def _prepare(self) -> None:
        super()._prepare()
        self._num_calls = Counter[int]()

    def _describe(self, index: int, output: RequestOutput, delta: ChatDelta) -> dict[str, Any]:
        calls = [{"index": n} | call_json(call) for n, call in enumerate(delta.tool_calls, self._num_calls[index])]
        self._num_calls[index] += len(calls)
        fields = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": calls}
        fields = {name: value for name, value in fields.items() if value}
        has_logprobs = self.body.logprobs or self.body.top_logprobs
        return {
            "delta": fields if output.first_index else {"role": "assistant", **fields},
            "logprobs": {"content": self._token_entries(output)} if has_logprobs else None,
        }

    def _as_whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {**choice, "message": {"content": None if "tool_calls" in message else "", **message}}


def call_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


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
