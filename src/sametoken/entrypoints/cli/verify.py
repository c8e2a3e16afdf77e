"""`sametoken verify`."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ...config import EngineConfig
from ...errors import ArgumentError, ModelError
from ...runtime.text import TextEngine
from ...utils import checks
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
_MAX_TOKENS, _NUM_ROWS = 32, 16
_TEMPERATURES = (0.0, 0.8)


@with_flag_groups
def verify(
    model: ModelArgument,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="With none, built-in ones. '-' is the lines of standard input."),
    ] = None,
    *,
    replay: Annotated[
        bool,
        typer.Option("--replay", help="MODEL is a job's output. Check every record, and compute some of them again."),
    ] = False,
    rows: Annotated[int | None, typer.Option(help=f"How many rows to replay: {_NUM_ROWS}, drawn by --seed.")] = None,
    other_model: Annotated[
        str | None, typer.Option("--model", help="Where the replayed job's model is, if it has moved.")
    ] = None,
    raw: RawFlag = False,
    as_json: JsonFlag = False,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Check that batching, padding, chunking, caching, preemption and drafts change no bit of any output.

    Each prompt is run greedily and at temperature 0.8, for 32 tokens, unless the flags say otherwise.
    With --device cuda, the CPU's outputs are compared too.
    """
    if replay:
        if prompts or raw or sampling.changed().keys() - {"seed"}:
            raise ArgumentError("--replay takes the prompts and the sampling settings from the job's output")
        options = engine_flags.changed() | ({"model": other_model} if other_model else {})
        count = checks.integer("--rows", _NUM_ROWS if rows is None else rows, 1)
        raise typer.Exit(_replay(Path(model), count, sampling.values.get("seed", 0), options, as_json))
    if rows is not None or other_model is not None:
        raise ArgumentError("--rows and --model need --replay")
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


def _replay(path: Path, count: int, seed: int, options: dict[str, Any], as_json: bool) -> bool:
    """Returns whether any record is at fault or any row differs."""
    from ..batch.replay import Replay  # slow to import

    job, outcomes = Replay(path), []
    if job.manifest:
        try:
            engine = TextEngine.load(EngineConfig(**job.manifest.options(options)))
        except ModelError as error:
            _print_rows(job.faults, as_json)
            raise ModelError(f"{error}. If the job's model is somewhere else, give it as --model") from None
        with engine:
            outcomes = job.run(engine, count, seed)
    _print_rows(job.faults, as_json)
    _print_rows(outcomes, as_json)
    num_same = sum(not outcome.difference for outcome in outcomes)
    differs = bool(job.faults) or num_same < len(outcomes)
    if not outcomes and not differs:
        raise ArgumentError(f"{path} holds no completed rows of a job")
    if not as_json:
        if job.faults:
            print("The output is not as its job wrote it.")
        elif job.last_digest:
            count = job.num_without_digests
            earlier = f" The first {count} have had a digest only since the job was resumed." if count else ""
            print(f"All {job.num_rows} records fit their digests.{earlier} The last digest is {job.last_digest}.")
        else:
            print(f"The {job.num_rows} records are in order. They have no digests, so other edits would not show.")
        if job.unrepeatable_cause:
            print(f"The first {job.num_unrepeatable} cannot be replayed, because {job.unrepeatable_cause}.")
        if job.trial_of and not job.faults:
            print(f"It is a trial: --limit stopped the job after {job.num_rows} of its {job.trial_of} rows.")
        verdict = "Outputs DIFFER." if differs else "Every token and log-probability is identical."
        print(f"{num_same} of {len(outcomes)} rows, drawn from {job.num_completed}, are the same. {verdict}")
    return differs


def _print_rows(findings: Sequence[tuple[int, str | None]], as_json: bool) -> None:
    for row, difference in findings:
        if as_json or difference:
            print(json.dumps({"row": row, "difference": difference}) if as_json else f"row {row}: {difference}")


def _row(outcome: verification.Outcome) -> str:
    count = f"{outcome.num_equal} of {outcome.num_compared}"
    return f"{outcome.name:<13}{count:<15}{outcome.first_difference or outcome.evidence}".rstrip()
