"""`sametoken batch`."""

import contextlib
import functools
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ...errors import ArgumentError
from ...utils import checks
from ...utils.extras import require_extra
from .flags import EngineFlags, ModelArgument, RawFlag, SamplingFlags, SystemFlag, text_or_file, with_flag_groups


@with_flag_groups
def batch(
    model: ModelArgument,
    source: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="JSON, JSON Lines, CSV, .xlsx, Parquet, Arrow or text, compressed or not, or a folder of shards."
            " '-' is standard input.",
        ),
    ],
    *,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="JSON Lines, unless it is named .csv, .tsv, .xlsx or .parquet. If it is there, the job resumes.",
        ),
    ],
    form: Annotated[
        str | None,
        typer.Option(
            "--format", help="The input's: json, jsonl, csv, tsv, xlsx, parquet, arrow or text. By default, by name."
        ),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The input's, such as cp1252. By default UTF-8.")] = None,
    sheet: Annotated[str | None, typer.Option(help="The workbook's sheet, if several could be meant.")] = None,
    split: Annotated[str | None, typer.Option(help="The folder's split, if it has several.")] = None,
    field: Annotated[
        str | None, typer.Option(help="The key of a JSON object that holds the rows, if several could.")
    ] = None,
    system: SystemFlag = None,
    template: Annotated[
        str | None, typer.Option(help="Builds prompts from columns, as 'Summarise: {text}' does: its text, or a file.")
    ] = None,
    raw: RawFlag = False,
    limit: Annotated[
        int | None, typer.Option(help="Stop after this many rows, to try a prompt. The full run goes on from them.")
    ] = None,
    reuse: Annotated[Path | None, typer.Option(help="An earlier output, whose unchanged rows are kept.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: at the address, or locally.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="The number of Ray actors, each with an engine.")] = None,
    gpu_workers: Annotated[
        int | None,
        typer.Option(help="How many of the workers get a GPU each. By default none, or all with --device cuda."),
    ] = None,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Answer a file of requests. Run it again after any interruption, and it goes on to the same output."""
    from ..batch import cluster, job, job_input, rows, tasks  # slow to import
    from ..batch.output import has_begun, open_output

    checks.one_of("--format", form, (None, *rows.FORMATS))
    checks.optional_integer("--limit", limit, 1)
    if checks.optional_integer("--workers", workers, 1) and not ray:
        raise ArgumentError("--workers needs --ray")
    if checks.optional_integer("--gpu-workers", gpu_workers, 0) is not None and not ray:
        raise ArgumentError("--gpu-workers needs --ray")
    workers = workers or gpu_workers or 1
    if (gpu_workers or 0) > workers:
        raise ArgumentError(f"--gpu-workers is {gpu_workers}, but there are only {workers} --workers in all")
    if ray:
        require_extra("--ray", "ray", "ray")
    for other in (Path(source), reuse):
        if other and other.exists() and output.exists() and other.samefile(output):
            raise ArgumentError(f"{output} would be both read and written. Choose another output")
    if Path(source).is_dir() and output.resolve().is_relative_to(Path(source).resolve()):
        raise ArgumentError(f"{output} would be read as a part of {source}. Choose an output outside that folder")
    parameters = sampling.changed()
    config = tasks.JobConfig(
        seed=parameters.pop("seed", 0),
        parameters=parameters,
        system=system and text_or_file(system),
        template=template and _template_text(template),
        raw=raw,
    )
    typed, start = {"system": system, "template": template, "stop": sampling.values.get("stop")}, time.perf_counter()
    with _rereadable(source) as path:
        name = "standard input" if source == "-" else source
        given = job_input.Input(
            path, name, config, form=form, encoding=encoding, sheet=sheet, split=split, field=field, typed=typed
        )
        if not has_begun(output):
            given.check_columns()
        num_rows = min(given.num_rows, limit or given.num_rows)
        with contextlib.closing(open_output(output, num_rows)) as file, engine_flags.load(model) as engine:
            num_gpus = workers * engine.config.is_on_gpu if gpu_workers is None else gpu_workers
            on_ray = functools.partial(cluster.run_on_ray, ray, workers, num_gpus) if ray else None
            summary = job.Job(given, engine).run(file, reuse, on_ray, limit)
    counts = {"already there": summary.num_resumed, "reused": summary.num_reused, "failed": summary.num_errors}
    notes = "".join(f", {count} {text}" for text, count in counts.items() if count)
    if summary.num_cut_off:
        notes += f" ({summary.num_cut_off} cut off: raise --max-tokens)"
    print(f"{summary.num_rows} rows in {output}{notes}; {time.perf_counter() - start:.1f} s", file=sys.stderr)
    if num_left := given.num_rows - summary.num_rows:
        print(f"For the other {num_left}, run the command again without --limit.", file=sys.stderr)
    if summary.num_earlier:
        print(
            f"An earlier release made {summary.num_earlier} of them, by its own rules."
            " For today's, run the job into a new output with --reuse.",
            file=sys.stderr,
        )
    raise typer.Exit(summary.num_errors > 0)


def _template_text(value: str) -> str:
    r"""Shells pass \n on as it is. It is a line break, unless other backslashes show that they are the text's own."""
    if (text := text_or_file(value)) != value or not set(re.findall(r"\\.?", text)) <= {r"\n", "\\\\"}:
        return text
    return re.sub(r"\\.", lambda found: "\n" if found[0] == r"\n" else "\\", text) if r"\n" in text else text


@contextlib.contextmanager
def _rereadable(source: str) -> Iterator[Path]:
    if source != "-" and not Path(source).is_fifo():
        yield Path(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder) / "input", "wb") as copy, contextlib.ExitStack() as stack:
            shutil.copyfileobj(sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb")), copy)
        yield Path(folder) / "input"
