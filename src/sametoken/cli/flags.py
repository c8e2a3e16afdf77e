"""The flags that all subcommands share, each defined once."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ..assembly.options import MAX_NUM_BATCHED_TOKENS
from ..llm import LLM
from ..request import SamplingParams
from ..text.lines import decode_lines

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub id or a folder.")]
RawFlag = Annotated[bool, typer.Option("--raw", help="Do not use the model's chat template.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, one object a line.")]


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text)


@dataclass(frozen=True)
class EngineFlags:
    draft: Annotated[
        list[str] | None, _flag("A smaller model, 'lookup', 'self', 'none' or 'auto' (the default). May be repeated.")
    ] = None
    draft_tokens: Annotated[int | None, _flag("Always guess up to this many tokens. By default it adapts.")] = None
    max_num_seqs: Annotated[int | None, _flag("The most sequences in a batch: 64, or 16 for speech.")] = None
    max_num_batched_tokens: Annotated[int, _flag("The most tokens in a step.")] = MAX_NUM_BATCHED_TOKENS
    max_model_len: Annotated[int | None, _flag("A limit on prompt and output together.")] = None
    cache_tokens: Annotated[int | None, _flag("The KV cache's capacity. By default, set by free memory.")] = None
    prefix_cache: Annotated[bool, _flag("Reuse the work on prompts that start alike.")] = True
    threads: Annotated[int | None, _flag("By default, one for each physical core.")] = None
    quantize: Annotated[str | None, _flag("Round the weights on load: 'int8' or 'int4'.")] = None
    kv_dtype: Annotated[str, _flag("The KV cache's type: 'float32' or 'float16'.")] = "float32"
    device: Annotated[str, _flag("'cpu', or 'cuda' or 'cuda:N' for an NVIDIA GPU.")] = "cpu"
    revision: Annotated[str | None, _flag("A branch, tag or commit on the hub.")] = None

    def options(self) -> dict[str, Any]:
        drafts = [draft for draft in self.draft or ["auto"] if draft.lower() != "none"]
        return _given(self) | {"draft": drafts}

    def load(self, model: str) -> LLM:
        return LLM(model, **self.options())


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: Annotated[int | None, _flag("The most tokens to generate.")] = None
    temperature: Annotated[float | None, _flag("0 is greedy.")] = None
    top_k: Annotated[int, _flag("Keep this many tokens; 0 keeps all.")] = 0
    top_p: Annotated[float, _flag("Keep the fewest tokens that reach this probability.")] = 1.0
    min_p: Annotated[float, _flag("Keep tokens at least this share as likely as the likeliest.")] = 0.0
    seed: Annotated[int | None, _flag("Makes sampling repeatable.")] = None
    n: Annotated[int, _flag("Completions for each prompt.", "-n", "--n")] = 1
    repetition_penalty: Annotated[float, _flag("Above 1, against tokens in the prompt or output.")] = 1.0
    presence_penalty: Annotated[float, _flag("Against tokens in the output.")] = 0.0
    frequency_penalty: Annotated[float, _flag("The same, for each time they are there.")] = 0.0
    min_tokens: Annotated[int, _flag("Do not stop before this many tokens.")] = 0
    stop: Annotated[list[str] | None, _flag("A string that ends the output. May be repeated.")] = None
    ignore_eos: Annotated[bool, _flag("Go on past the model's end tokens.", "--ignore-eos")] = False
    top_logprobs: Annotated[int, _flag("Report this many of the likeliest tokens at each step.")] = 0
    json_schema: Annotated[str | None, _flag("A JSON schema for the output: its text, or a file.")] = None

    def params(self, **defaults: Any) -> SamplingParams:
        given = _given(self)
        if self.json_schema is not None and not self.json_schema.lstrip().startswith("{"):
            given["json_schema"] = "\n".join(
                decode_lines(Path(self.json_schema).read_bytes(), self.json_schema).values()
            )
        return SamplingParams(**defaults | given)

    def changed(self) -> dict[str, Any]:
        """The checked values of the flags that are not at their defaults."""
        params, defaults = self.params(max_tokens=None), _given(SamplingFlags())
        values = {name: getattr(params, name) for name, value in _given(self).items() if defaults.get(name) != value}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _given(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(flags).items() if value is not None}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as flags, and hand the command the filled dataclass."""
    groups: dict[str, Any] = {}
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if not dataclasses.is_dataclass(group := parameter.annotation):
            parameters.append(parameter)
            continue
        groups[parameter.name], hints = group, typing.get_type_hints(group, include_extras=True)
        parameters += [
            inspect.Parameter(field.name, parameter.KEYWORD_ONLY, default=field.default, annotation=hints[field.name])
            for field in dataclasses.fields(group)
        ]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
