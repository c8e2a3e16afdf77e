"""`sametoken batch`."""

import contextlib
import itertools
import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from ...errors import ArgumentError
from ...utils import checks
from ...utils.extras import require_extra
from ..engines.text import TextEngine
from .flags import EngineFlags, ModelArgument, RawFlag, SamplingFlags, with_flag_groups

_NUM_ARGUMENTS = 2


@with_flag_groups
def batch(
    model: ModelArgument,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="JSON Lines, CSV, Parquet or text. '-' is standard input.")
    ],
    *,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="JSON Lines, or Parquet if it is named so. If it is there, the job resumes."
        ),
    ],
    form: Annotated[
        str | None, typer.Option("--format", help="'jsonl', 'csv', 'parquet' or 'text'. By default, by name.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="The input's, such as cp1252. By default UTF-8.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    template: Annotated[str | None, typer.Option(help="Builds prompts from columns: 'Summarise: {text}'.")] = None,
    raw: RawFlag = False,
    reuse: Annotated[Path | None, typer.Option(help="An earlier output, whose unchanged rows are kept.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on Ray: at the address, or locally.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="The number of Ray actors, each with an engine.")] = None,
    engine_flags: EngineFlags,
    sampling: SamplingFlags,
) -> None:
    """Answer a file of requests. Run it again after any interruption, and it goes on to the same output."""
    from ..batch import answers, cluster, job, records, rows, tasks  # slow to import

    checks.one_of("--format", form, (None, *rows.FORMATS))
    if checks.optional_integer("--workers", workers, 1) and not ray:
        raise ArgumentError("--workers needs --ray")
    if ray:
        require_extra("--ray", "ray", "ray", "pyarrow")
    for other in (Path(source), reuse):
        if other and other.exists() and output.exists() and other.samefile(output):
            raise ArgumentError(f"{output} would be both read and written. Choose another output")
    parameters = sampling.changed()
    config = tasks.JobConfig(
        seed=parameters.pop("seed", 0), parameters=parameters, system=system, template=template, raw=raw
    )
    with _rereadable(source) as path:
        name = "standard input" if source == "-" else source
        work, start = job.Job(path, name, form, encoding, config, records.begun_as(output)), time.perf_counter()
        with contextlib.closing(records.open_output(output)) as file, engine_flags.load(model) as loaded:

            def run(
                engine: TextEngine, items: Iterator[answers.Item], count: int
            ) -> Generator[dict[str, Any], None, None]:
                if not ray:
                    return answers.answer(engine, items)
                fingerprint = engine.fingerprint
                engine.close()
                loaded.close()
                return cluster.run_on_ray(ray, workers or 1, engine.config, fingerprint, items, count)

            summary = work.run(loaded, file, reuse, run)
    counts = {"already there": summary.num_resumed, "reused": summary.num_reused, "failed": summary.num_errors}
    notes = "".join(f", {count} {text}" for text, count in counts.items() if count)
    if summary.num_cut_off:
        notes += f" ({summary.num_cut_off} cut off within their JSON: raise --max-tokens)"
    print(f"{summary.num_rows} rows in {output}{notes}; {time.perf_counter() - start:.1f} s", file=sys.stderr)
    raise typer.Exit(summary.num_errors > 0)


def with_ray_address(app: typer.Typer, arguments: list[str]) -> list[str]:
    """Typer has no options whose value may be left out. A word after `--ray` is its value if no argument lacks it."""
    if "--ray" not in arguments:
        return arguments
    commands: Any = typer.main.get_command(app)
    options = (each for each in commands.commands["batch"].params if each.param_type_name == "option")
    with_values = {name for option in options if not option.is_flag for name in option.opts}
    pairs, at = itertools.pairwise(arguments), arguments.index("--ray")
    others = [each for before, each in pairs if before not in with_values and (each == "-" or each[:1] != "-")]
    after = "".join(arguments[at + 1 : at + 2]) or "-"
    is_address = after[0] != "-" and (len(others) >= _NUM_ARGUMENTS or ":" in after or after in ("auto", "local"))
    return arguments if is_address else [*arguments[:at], "--ray=local", *arguments[at + 1 :]]


@contextlib.contextmanager
def _rereadable(source: str) -> Iterator[Path]:
    if source != "-" and not Path(source).is_fifo():
        yield Path(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder) / "input", "wb") as copy, contextlib.ExitStack() as stack:
            shutil.copyfileobj(sys.stdin.buffer if source == "-" else stack.enter_context(open(source, "rb")), copy)
        yield Path(folder) / "input"
