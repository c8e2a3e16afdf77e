"""`sametoken bench`."""

import dataclasses
import itertools
import json
import sys
from typing import Annotated

import typer

from ...backends import devices
from ...errors import ArgumentError
from ...utils import checks, machine
from ..measuring import speed, workloads
from .flags import EngineFlags, JsonFlag, ModelArgument, RawFlag, SamplingFlags, with_flag_groups
from .prompts import encode_prompts

_MAX_TOKENS = 64
_HEADINGS = (
    "batch",
    "prefill/s",
    "decode/s",
    "total/s",
    "first token",
    "accepted",
    "peak memory",
    "bandwidth",
    "FMA peak",
    "integer peak",
)


@with_flag_groups
def bench(
    model: ModelArgument,
    *,
    prompts: Annotated[
        str,
        typer.Option(help="'chat', 'editing', 'long', or a file: JSON Lines with messages or prompt, or plain lines."),
    ] = "chat",
    batch_size: Annotated[list[int] | None, typer.Option(help="May be repeated. By default 1, 2, 4 and 8.")] = None,
    repeats: Annotated[int, typer.Option(help="The run with the median total speed is shown.")] = 3,
    tune: Annotated[bool, typer.Option("--tune", help="First measure again which kernels suit this CPU.")] = False,
    raw: RawFlag = False,
    as_json: JsonFlag = False,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Measure speed on this machine, in tokens a second and as shares of what the machine can do at best."""
    sizes = [checks.integer("--batch-size", size, 1) for size in batch_size or (1, 2, 4, 8)]
    checks.integer("--repeats", repeats, 1)
    params = sampling.params(max_tokens=_MAX_TOKENS, seed=0, num_beams=1)
    if params.n != 1:
        raise ArgumentError("n must be 1 here. Use --batch-size")
    conversations = workloads.load_conversations(prompts)
    if tune and engine_flags.config(model).is_on_gpu:
        raise ArgumentError("--tune chooses among the CPU's kernels, and a GPU has nothing to tune. Leave it out")
    if tune:
        devices.forget_tuning()
    with engine_flags.load(model) as engine:
        if tune:
            print(devices.describe_tuning(), file=sys.stderr)
        encoded = [prompt.token_ids for prompt in encode_prompts(engine, conversations[: max(sizes)], raw=raw)]
        batches = [list(itertools.islice(itertools.cycle(encoded), size)) for size in sizes]
        warm_up = dataclasses.replace(params, max_tokens=2, min_tokens=0)
        engine.complete(engine.prompt_requests(encoded[:1], warm_up))
        limits = speed.measure_limits(engine)
        peaks = f"reads {limits.bytes_per_second / 1e9:.0f} GB/s, computes {limits.flops / 1e9:.0f} GFLOP/s"
        with_bytes = f", or {limits.integer_ops / 1e9:.0f} GOP/s with bytes" if limits.integer_ops else ""
        print(f"The {'GPU' if engine.config.is_on_gpu else 'machine'}: {peaks}{with_bytes}.", file=sys.stderr)
        if not as_json:
            print("  ".join(_HEADINGS))
        for batch in batches:
            runs = [speed.measure(engine, batch, params, limits) for _ in range(repeats)]
            median = sorted(runs, key=lambda run: run.tokens_per_second)[repeats // 2]
            print(
                json.dumps({**dataclasses.asdict(median), **limits._asdict()}) if as_json else _row(median), flush=True
            )


def _row(run: speed.Speed) -> str:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    cells = (
        str(run.batch_size),
        *(
            shown(rate, ".1f")
            for rate in (run.prefill_tokens_per_second, run.decode_tokens_per_second, run.tokens_per_second)
        ),
        f"{run.first_token_seconds:.2f} s",
        shown(run.acceptance, ".0%"),
        machine.format_bytes(run.peak_bytes),
        *(shown(share, ".0%") for share in (run.bandwidth_share, run.fma_share, run.integer_share)),
    )
    return "  ".join(cell.rjust(len(heading)) for cell, heading in zip(cells, _HEADINGS, strict=True))
