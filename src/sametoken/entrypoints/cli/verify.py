"""`sametoken verify`."""

import dataclasses
import json
from typing import Annotated

import typer

from ..measuring import verification
from .flags import EngineFlags, JsonFlag, ModelArgument, RawFlag, SamplingFlags, with_flag_groups
from .prompts import encode_prompts, read_prompts

_PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Fix the spelling in this note, and repeat it in full: The meating has been moved to Thursday afternoon becuase"
    " the large room is being painted. Please bring your laptop and the latest sales figures.",
    "One, two, three, four. One, two, three, four. One, two,",
]
_MAX_TOKENS = 32
_TEMPERATURES = (0.0, 0.8)


@with_flag_groups
def verify(
    model: ModelArgument,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="With none, built-in ones. '-' is the lines of standard input."),
    ] = None,
    *,
    raw: RawFlag = False,
    as_json: JsonFlag = False,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Check that batching, padding, chunking, caching, preemption and drafts change no bit of any output.

    Each prompt is run greedily and at temperature 0.8, for 32 tokens, unless the flags say otherwise.
    """
    temperatures = [sampling.values["temperature"]] if "temperature" in sampling.values else _TEMPERATURES
    settings = [sampling.params(max_tokens=_MAX_TOKENS, temperature=each, seed=0) for each in temperatures]
    texts = read_prompts(prompts or _PROMPTS)
    with engine_flags.load(model) as engine:
        encoded = [prompt.token_ids for prompt in encode_prompts(engine, texts, raw=raw)]
        for params in settings:
            engine.prompt_requests(encoded, params)  # refuses a bad prompt by its number
        cases = [verification.Case(i, ids, params) for params in settings for i, ids in enumerate(encoded)]
        if not as_json:
            print(f"{'run':<13}{'same as alone':<15}notes", flush=True)
        differs = False
        for outcome in verification.verify(engine, cases):
            differs |= outcome.first_difference is not None
            print(json.dumps(dataclasses.asdict(outcome)) if as_json else _row(outcome), flush=True)
    if not as_json:
        print("Outputs DIFFER." if differs else "Every token and log-probability is identical.")
    raise typer.Exit(differs)


def _row(outcome: verification.Outcome) -> str:
    count = f"{outcome.num_equal} of {outcome.num_compared}"
    return f"{outcome.name:<13}{count:<15}{outcome.first_difference or outcome.evidence}".rstrip()
