"""The bodies of requests. A null is a missing field, and a field that is not listed is refused."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field
from pydantic_core import PydanticKnownError

from ...inputs import SHAPES, SamplingParams
from ...text.tools.cursor import finite_number
from ...utils.checks import describe
from ...utils.fields import declared_fields
from .errors import ApiError

MAX_NESTING, MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_LIST = 64, 128, 20, 1024
MAX_CONTAINERS = 200_000  # objects, arrays and fields in a body

_LONG_JSON = 1 << 16
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
FAST = Field(fail_fast=True)  # or a list of a million wrong items gives a million errors
_Count = Annotated[int, Field(ge=0)]
TokenIds = Annotated[list[int], FAST]
_FewIds = Annotated[list[int], Field(max_length=MAX_LIST), FAST]
_Word = Annotated[list[int], Field(max_length=MAX_CHOICES), FAST]
_Stop = Annotated[str, Field(max_length=MAX_LIST)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_ERROR_ORDER = (  # which of several wrong fields is named. Jobs store the message, so it cannot change
    "model max_tokens max_completion_tokens temperature top_p n seed stop presence_penalty frequency_penalty logit_bias"
    " response_format stream stream_options top_k min_p repetition_penalty min_tokens stop_token_ids ignore_eos"
    " logprobs_mode json_schema"
)
_RANKS: dict[int | str, int] = {name: rank for rank, name in enumerate(_ERROR_ORDER.split())}
BodyType = TypeVar("BodyType", bound=pydantic.BaseModel)


def _few(values: Any) -> Any:
    """pydantic would count them only after it has made an error of each."""
    if isinstance(values, dict) and len(values) > MAX_LIST:
        raise PydanticKnownError(
            "too_long", {"field_type": "Dictionary", "max_length": MAX_LIST, "actual_length": len(values)}
        )
    return values


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Part(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        values = _few(values)
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class NamedSchema(Part):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Part):
    """vLLM's."""

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], FAST] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = True  # JSON is on one line in any case


class Function(Part):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class ToolList(Part):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(min_length=1, max_length=MAX_CHOICES), FAST]


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    allowed_tools: ToolList


class OpenPart(Part):
    """Clients send back whole messages that they received, with fields that only a template may care for."""

    model_config = pydantic.ConfigDict(extra="allow")


class CalledFunction(OpenPart):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(OpenPart):
    function: CalledFunction


class Message(OpenPart):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], FAST] | None = None
    tool_calls: Annotated[list[ToolCall], FAST] = []
    function_call: None = None  # the form before `tool_calls`, which no template would show


SAMPLING_FIELDS: dict[str, Any] = {
    name: (field.type, field.default)
    for name, field in declared_fields(SamplingParams).items()
    if name != "top_logprobs"
}
"""Those of `SamplingParams`, which checks their ranges. Each endpoint has its own field for `top_logprobs`."""

_SamplingPart: Any = pydantic.create_model("SamplingPart", __base__=Part, **SAMPLING_FIELDS)


class Body(_SamplingPart, Part):  # type: ignore[misc]
    # The sampling fields to which OpenAI's API gives another default or type, or the server a limit
    max_tokens: _Count | Literal["auto"] | None = None
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[list[_Stop], Field(max_length=MAX_CHOICES), FAST, pydantic.BeforeValidator(_listed)] | None = None
    logit_bias: Annotated[
        dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float],
        Field(max_length=MAX_LIST),
        pydantic.BeforeValidator(_few),
    ] = {}
    min_tokens: _Count | None = None
    stop_token_ids: _FewIds = []
    suppress_tokens: _FewIds | None = None
    begin_suppress_tokens: _FewIds | None = None
    bad_words_ids: Annotated[list[_Word], Field(max_length=MAX_LIST), FAST] | None = None
    json_schema: dict[str, Any] | None = None
    choice: Annotated[list[str], FAST] | None = None
    # The API's own
    model: str | None = None
    max_completion_tokens: _Count | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    prompt_logprobs: Top | None = None
    # These partition the caches.
    user: Any = None
    safety_identifier: Any = None
    cache_salt: Any = None
    # These have no effect.
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prompt_cache_options: Any = None
    prediction: Any = None

    @property
    def has_grammar(self) -> bool:
        return bool(self.shapes)

    @property
    def cache_partition(self) -> bytes:
        """A digest of all that names its sender. It is empty for a request that names nobody."""
        names = [self.user, self.safety_identifier, self.cache_salt]
        return b"" if names == [None] * 3 else hashlib.sha256(json.dumps(names).encode()).digest()

    @property
    def shapes(self) -> list[tuple[str, Any]]:
        """Each constraint that it asks for, with the name that `SamplingParams` has for it."""
        given = [(name, getattr(part, name)) for part in (self, self.structured_outputs) for name in SHAPES]
        if (wanted := self.response_format) and wanted.type != "text":
            given.append(("json_schema", wanted.json_schema.definition if wanted.json_schema else {"type": "object"}))
        given += [("json_schema", {"type": "object"})] * self.structured_outputs.json_object
        return [(name, value) for name, value in given if value is not None]


class ChatBody(Body):
    messages: Annotated[list[Message], Field(min_length=1), FAST]
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_CHOICES), FAST] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    modalities: Annotated[list[Literal["text"]], FAST] = ["text"]
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    allow_special_tokens: bool | None = None

    @property
    def has_grammar(self) -> bool:
        is_forced = self.tool_choice != "auto" or any(tool.function.strict for tool in self.tools)
        return super().has_grammar or (is_forced and self.tool_choice != "none")


class CompletionBody(Body):
    prompt: str | TokenIds | Annotated[list[str], FAST] | Annotated[list[TokenIds], FAST]
    logprobs: Top | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""


def check_json_size(data: bytes) -> None:
    """Before parsing, which takes many times the memory of the text, and lets no other thread run."""

    def count(text: bytes) -> int:
        return sum(map(text.count, b"[{:"))

    if count(data) > MAX_CONTAINERS and count(_STRING.sub(lambda string: b"", data)) > MAX_CONTAINERS:
        raise ApiError(f"the JSON has more than {MAX_CONTAINERS} objects, arrays and fields")


def parse_json(data: bytes | str) -> Any:
    parse_int = (lambda text: int(text)) if len(data) > _LONG_JSON else int  # in Python code, other threads get turns
    try:
        value = json.loads(data, parse_int=parse_int, parse_float=finite_number, parse_constant=finite_number)
    except ValueError as error:
        raise ApiError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [child for parent in level for child in _children(parent) if isinstance(child, dict | list)]
    if level:
        raise _too_deep()
    return value


def validate(kind: type[BodyType], values: Any) -> BodyType:
    if not isinstance(values, dict):
        raise ApiError(f"the body must be a JSON object, not {describe(values)}")
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as invalid:
        errors = sorted(invalid.errors(), key=lambda each: _RANKS.get(next(iter(each["loc"]), ""), len(_RANKS)))
        # Of a union's errors, that of the member which got furthest, or which has the value's type
        error = max(errors, key=lambda each: (len(each["loc"]), not each["type"].endswith(("_type", "literal_error"))))
    path, value = [], values
    for step in error["loc"]:  # it names the members of unions too
        if isinstance(value, dict) and step in value or isinstance(value, list) and isinstance(step, int):  # noqa: RUF021
            path.append(str(step))
            value = value[step]
    name = ".".join([*path, str(error["loc"][-1])] if error["type"] == "missing" else path)[:100]
    if error["type"] in ("extra_forbidden", "none_required"):
        raise ApiError(f"{name} is not supported", param=name, code="unsupported_parameter")
    raise ApiError(f"{name}: {error['msg']}", param=name)


def _children(value: Any) -> Iterable[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return () if {dict, list}.isdisjoint(map(type, children)) else children


def _too_deep() -> ApiError:
    return ApiError(f"the JSON is nested more than {MAX_NESTING} deep")
