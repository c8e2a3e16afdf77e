"""`sametoken generate`."""

import dataclasses
import json
import sys
import time
from typing import Annotated

import typer

from ...engine.prompts import TokenizedPrompt
from ...errors import ArgumentError
from ...inputs import SamplingParams
from ...outputs import Completion
from ...runtime.text import TextEngine
from .flags import (
    EngineFlags,
    JsonFlag,
    ModelArgument,
    RawFlag,
    SamplingFlags,
    SystemFlag,
    text_or_file,
    with_flag_groups,
)
from .prompts import encode_prompts, read_prompts, with_piped_text


@with_flag_groups
def generate(
    model: ModelArgument,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]...", help="With none, or '-': the lines of standard input.")
    ] = None,
    *,
    system: SystemFlag = None,
    raw: RawFlag = False,
    as_json: JsonFlag = False,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Answer prompts. A single one is streamed; several run as a batch. Piped text follows each prompt."""
    params = sampling.params()
    if not prompts and (sys.stdin is None or sys.stdin.isatty()):
        raise ArgumentError("there are no prompts. Give them as arguments, or on standard input, one a line")
    texts = with_piped_text(prompts) if prompts and "-" not in prompts else read_prompts(prompts or ["-"])
    system = system and text_or_file(system)
    with engine_flags.load(model) as engine:
        encoded = encode_prompts(engine, texts, raw=raw, system=system, json_schema=params.json_schema)
        start = time.perf_counter()
        if len(encoded) * params.n == 1 and params.num_beams in (None, 1) and not as_json:
            completions = _stream(engine, encoded[0], params)
        else:
            completions = engine.complete(engine.prompt_requests(encoded, params))
            for index, completion in enumerate(completions):
                _print(texts[index // params.n], completion, as_json)
        seconds = time.perf_counter() - start
    print(_summary(completions, seconds, params), file=sys.stderr)
    for index, completion in enumerate(completions):
        if completion.error:
            print(f"error: prompt {index // params.n}: {completion.error}", file=sys.stderr)
    raise typer.Exit(any(completion.error for completion in completions))


def _stream(engine: TextEngine, prompt: TokenizedPrompt, params: SamplingParams) -> list[Completion]:
    completions = []
    for delta in engine.stream(engine.stream_requests(prompt, params)):
        print(delta.text, end="\n" if delta.completion else "", flush=True)
        completions += [delta.completion] if delta.completion else []
    return completions


def _print(prompt: str, completion: Completion, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"prompt": prompt, **dataclasses.asdict(completion)}), flush=True)
    else:
        print(f">>> {prompt}\n{completion.text}\n", flush=True)


def _summary(completions: list[Completion], seconds: float, params: SamplingParams) -> str:
    num_tokens = sum(len(completion.token_ids) for completion in completions)
    parts = [f"{num_tokens} tokens in {seconds:.1f} s, {num_tokens / seconds:.1f} tokens/s"]
    if drafted := sum(completion.stats.drafted for completion in completions):
        accepted = sum(completion.stats.accepted for completion in completions)
        parts.append(f"{accepted} of {drafted} drafted tokens accepted ({accepted / drafted:.0%})")
    if num_cut := sum(completion.finish_reason == "length" for completion in completions):
        parts.append(f"{num_cut} of {len(completions)} stopped at the length limit")
    if params.temperature and len(completions) == params.n:
        parts.append(f"seed {completions[0].seed}")
    return "; ".join(parts)
