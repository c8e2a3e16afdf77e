"""The body of `/v1/responses`, and the chat that it amounts to."""

import itertools
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from ....text.chat import joined_parts
from ....utils.checks import describe
from ..errors import ApiError
from ..request import ApiRequest, RequestBody
from ..validation import FAST, OpenModel, StrictModel, validate
from .bodies import MAX_CHOICES, NamedSchema
from .chat import ChatBody, Effort, Function

LOGPROBS = "message.output_text.logprobs"
_CHAT_ONLY = {"messages", "tools", "tool_choice", "response_format", "reasoning_effort", "modalities", "prediction"}
_CHAT_ONLY |= {"max_tokens", "max_completion_tokens", "n", "logprobs", "prompt_logprobs"}
_SHARED: dict[str, Any] = {name: (field.annotation, field) for name, field in ChatBody.model_fields.items()}
_SHARED = {name: declared for name, declared in _SHARED.items() if name not in _CHAT_ONLY}
_SharedFields: Any = pydantic.create_model("SharedFields", __base__=RequestBody, **_SHARED)
_STATEFUL = ("previous_response_id", "conversation", "prompt")
_Text = str | Annotated[list[dict[str, Any]], FAST]


class FunctionTool(Function):
    type: Literal["function"]


class NamedFunction(StrictModel):
    type: Literal["function"]
    name: str


class AllowedFunctions(StrictModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedFunction], Field(min_length=1, max_length=MAX_CHOICES), FAST]


class PlainFormat(StrictModel):
    type: Literal["text", "json_object"]


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(StrictModel):
    format: PlainFormat | SchemaFormat = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class Reasoning(StrictModel):
    effort: Effort | None = None
    # The whole reasoning is returned, and never a summary.
    summary: Any = None
    generate_summary: Any = None


class Item(OpenModel):
    """Clients send back whole items that they received."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Text = ""
    summary: _Text = ""
    name: str | None = None
    arguments: str = "{}"
    call_id: str | None = None
    output: _Text = ""


class ResponsesBody(_SharedFields, RequestBody):  # type: ignore[misc]
    input: str | Annotated[list[Item], Field(min_length=1), FAST]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], Field(max_length=MAX_CHOICES), FAST] = []
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions = "auto"
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    include: Annotated[list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]], FAST] = []
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False

    @classmethod
    def read(cls, values: Any) -> Self:
        """What needs a store or a hosted tool is refused by name."""
        given = values if isinstance(values, dict) else {}
        for name in (name for name in _STATEFUL if given.get(name) is not None):
            message = f"{name} is not supported: this server stores nothing. Send the whole conversation as input"
            raise ApiError(message, param=name, code="unsupported_parameter")
        tools = enumerate(listed if isinstance(listed := given.get("tools"), list) else ())
        for place, tool in (*((f"tools.{n}", each) for n, each in tools), ("tool_choice", given.get("tool_choice"))):
            if isinstance(tool, dict) and tool.get("type", "function") not in ("function", "allowed_tools"):
                message = f"the tool {describe(tool['type'])} is not supported. Only function tools are"
                raise ApiError(message, param=f"{place}.type", code="unsupported_parameter")
        return validate(cls, values)

    def translate(self, *, verbatim: bool) -> ApiRequest:
        """By way of a chat's body, so that both endpoints give the same tokens."""
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        values = self.model_dump(include=set(_SHARED), exclude_unset=True, by_alias=True) | {
            "messages": _with_one_system_message(system + _messages(items, verbatim)),
            "tools": list(map(_chat_tool, self.tools)),
            "tool_choice": self._chat_tool_choice(),
            "response_format": _wrapped(self.text.format, "json_schema"),
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
        }
        return replace(ChatBody.read(values).translate(verbatim=verbatim), body=self)

    def _chat_tool_choice(self) -> Any:
        if isinstance(choice := self.tool_choice, AllowedFunctions):
            allowed = {"mode": choice.mode, "tools": list(map(_chat_tool, choice.tools))}
            return {"type": choice.type, "allowed_tools": allowed}
        return choice if isinstance(choice, str) else _chat_tool(choice)


def _chat_tool(tool: StrictModel) -> dict[str, Any]:
    return _wrapped(tool, "function")


def _wrapped(part: StrictModel, key: str) -> dict[str, Any]:
    """Chat puts all but the type one level down."""
    values = part.model_dump(exclude_unset=True, by_alias=True)
    return {"type": values.pop("type"), key: values or None}


def _with_one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """At the start. Many templates drop or refuse a second one."""
    leading = list(itertools.takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    joined = {"role": "system", "content": "\n\n".join(each["content"] for each in leading)}
    return [joined, *messages[len(leading) :]] if leading else messages


def _messages(items: list[Item], verbatim: bool) -> list[dict[str, Any]]:
    """The items of one reply become one message again."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        needed = {"message": ["role"], "function_call": ["name", "call_id"], "function_call_output": ["call_id"]}
        for name in (name for name in needed.get(item.type, ()) if getattr(item, name) is None):
            raise ApiError(f"input.{index}.{name}: Field required", param=f"input.{index}.{name}")
        text = _text(item.output or item.content or item.summary, index, verbatim)
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        elif text or item.type != "reasoning":
            key = {"message": "content", "reasoning": "reasoning_content", "function_call": "tool_calls"}[item.type]
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (key != "tool_calls" and last.keys() & {key, "content"}):
                messages.append(last := {"role": "assistant"})
            if key == "tool_calls":
                function = {"name": item.name, "arguments": item.arguments}
                last.setdefault(key, []).append({"id": item.call_id, "type": "function", "function": function})
            else:
                last[key] = text
    return messages


def _text(content: str | list[dict[str, Any]], index: int, verbatim: bool) -> str:
    if isinstance(content, str):
        return content
    texts = [part.get("text", part.get("refusal")) for part in content]
    for part in (part for part, text in zip(content, texts, strict=True) if not isinstance(text, str)):
        message = f"input.{index} has a part that is not text ({describe(part.get('type'))}). Only text is read"
        raise ApiError(message, param=f"input.{index}")
    return joined_parts(map(str, texts), verbatim=verbatim)
