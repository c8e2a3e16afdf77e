"""Runs every case, and writes docs/performance.md's tables, docs/race.svg and the README's headline.

    python -m benchmarks --llama-bin DIR --ik-bin DIR --files DIR [--avx2-llama-bin DIR --avx2-ik-bin DIR]

Run it from the checkout's root, on an idle machine. It needs the `dev` extra, ctranslate2, faster-whisper and
matplotlib. Each finished case is kept in the results file, so the same command resumes. The documents are written
once every case has a result. A ratio is printed with its range over the rounds, or for many rounds with a 95% interval.

Engines load one at a time, and the run has a temporary code cache and disk cache. So kernels are tuned on the idle
machine, and your own caches stay as they are.
"""

import argparse
import contextlib
import fnmatch
import functools
import hashlib
import importlib.metadata
import json
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from . import report
from .cases import CASES, TABLES, Case, baseline_cases
from .engines import IK, LLAMA, Machine, Setup, build_name, processor_facts
from .turns import Worker, take_turns
from .workloads import Sources, Turn, Workload, run_turn

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"
PEER_PACKAGES = ("ctranslate2", "faster-whisper", "transformers", "torch", "lm_eval")


class Runner:
    """Measures cases on one machine with one set of inputs."""

    def __init__(self, machine: Machine, sources: Sources) -> None:
        self._machine, self._sources = machine, sources
        self._references: dict[str, Any] = {}

    def key(self, case: Case) -> str:
        """A digest of all that a case's result depends on, apart from the source code and the machine."""
        setups = [replace(setup, source=None) for setup in case.setups]
        data = pickle.dumps(self._data(case.workload, case.setups[0].model))
        return hashlib.sha256(repr((case.workload, setups, case.repeats, case.starts)).encode() + data).hexdigest()

    def measure(self, case: Case) -> report.Result:
        all_turns: list[list[Turn]] = [[] for _ in case.setups]
        order = list(zip(case.setups, all_turns, strict=True))
        for _ in range(case.starts):
            with contextlib.ExitStack() as stack:
                sides = [stack.enter_context(self._side(setup, case.workload, case.repeats > 1)) for setup, _ in order]
                for (_, turns), new_turns in zip(order, take_turns(sides, case.repeats), strict=True):
                    turns += new_turns
            order.reverse()
        if case.outputs_must_agree and any(t.outputs != all_turns[0][0].outputs for each in all_turns for t in each):
            raise RuntimeError("the outputs differ")
        return [
            {"turns": [turn.figures for turn in turns], "checks": self._check(setup, case.workload, turns)}
            for setup, turns in zip(case.setups, all_turns, strict=True)
        ]

    def _data(self, workload: Workload, model: str) -> Any:
        return workload.prepare(self._sources, model)

    @contextlib.contextmanager
    def _side(self, setup: Setup, workload: Workload, is_timed: bool) -> Iterator[Any]:
        """Starts an engine, and yields the function that gives it a turn."""
        make_engine = functools.partial(setup.engine, setup, self._machine, workload.batch_size)
        with contextlib.closing(Worker(make_engine, setup.source)) as worker:
            if is_timed and setup.engine.needs_warm_up:
                worker.call(run_turn, workload.shortened(), self._data(workload.shortened(), setup.model))
            yield functools.partial(worker.call, run_turn, workload, self._data(workload, setup.model))

    def _check(self, setup: Setup, workload: Workload, turns: Sequence[Turn]) -> dict[str, float]:
        if not (reference := workload.reference(setup)):
            return {}
        if (name := repr(reference)) not in self._references:
            with self._side(*reference, is_timed=False) as take_turn:
                self._references[name] = take_turn().outputs
        return workload.compare([turn.outputs for turn in turns], self._references[name])


class ResultsFile:
    """Finished cases, which all come from the same source code, peers and machine."""

    def __init__(self, path: Path, machine: Machine) -> None:
        self._path, self._machine = path, machine
        self._stored = json.loads(path.read_text()) if path.exists() else {"run": self._run(), "cases": {}}
        self._refuse_another_run()

    def get(self, name: str, key: str) -> report.Result | None:
        entry = self._stored["cases"].get(name)
        return entry["result"] if entry and entry["key"] == key else None

    def __contains__(self, name: str) -> bool:
        return name in self._stored["cases"]

    def put(self, name: str, key: str, result: report.Result) -> None:
        self._refuse_another_run()
        self._stored["cases"][name] = {"key": key, "result": result}
        (partial := self._path.with_name(self._path.name + ".partial")).write_text(json.dumps(self._stored))
        partial.replace(self._path)

    def _run(self) -> dict[str, Any]:
        code = b"".join(path.read_bytes() for path in sorted(SOURCE.rglob("*.py")))
        built = {name: (folder / "llama-server").stat().st_mtime for name, folder in self._machine.binaries.items()}
        return {
            "source code": hashlib.sha256(code).hexdigest(),
            "hardware": [processor_name(), self._machine.threads],
            "peers": built | peer_versions(),
        }

    def _refuse_another_run(self) -> None:
        for part, value in self._run().items():
            if self._stored["run"][part] != value:
                sys.exit(f"{self._path} is from a run with other {part}. Delete it, or give another --results")


def processor_name() -> str:
    """With its family and model on Linux, since a virtual machine's name for it can be as vague as "AMD EPYC"."""
    with contextlib.suppress(KeyError):
        facts = processor_facts()
        return f"{facts['model name']}, family {facts['cpu family']}, model {facts['model']}"
    return platform.processor() or platform.machine()


def peer_versions() -> dict[str, str]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {name: installed[name] for name in PEER_PACKAGES if name in installed}


def conditions(arguments: argparse.Namespace) -> str:
    """The page's paragraph on the hardware, the peers' versions and the inputs."""
    versions = ", ".join(f"{name} {version}" for name, version in peer_versions().items())
    return f"Measured with {arguments.threads} threads on {processor_name()}, with {versions}. {arguments.note}"


@contextlib.contextmanager
def checked_out(revision: str) -> Iterator[tuple[str, str]]:
    """The commit's short hash, and a temporary copy of its `src`."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", revision], cwd=ROOT, text=True).strip()
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive, check=True)
        yield commit, f"{folder}/src"


def program_folder(text: str) -> Path:
    for name in ("llama-server", "llama-batched-bench"):
        if not (Path(text) / name).exists():
            raise argparse.ArgumentTypeError(f"{text} has no {name}")
    return Path(text).resolve()


def run(arguments: argparse.Namespace, cases: list[Case]) -> bool:
    """Returns whether every case that it tried has a result."""
    folders = {LLAMA: arguments.llama_bin, build_name(LLAMA, True): arguments.avx2_llama_bin}
    folders |= {IK: arguments.ik_bin, build_name(IK, True): arguments.avx2_ik_bin}
    binaries = {name: folder for name, folder in folders.items() if folder}
    machine = Machine(arguments.threads, arguments.files.resolve(), binaries)
    runner = Runner(machine, Sources(arguments.prompts, arguments.long_prompts, arguments.audio))
    stored, results, failed = ResultsFile(arguments.results, machine), {}, []
    for case in cases:
        is_wanted = any(fnmatch.fnmatchcase(case.name, pattern) for pattern in arguments.only or ["*"])
        if not is_wanted and case.name not in stored:
            continue
        start = time.monotonic()
        try:
            key = runner.key(case)
            if is_wanted and (arguments.only or not stored.get(case.name, key)):
                stored.put(case.name, key, runner.measure(case))
        except Exception:
            traceback.print_exc()
            failed.append(case.name)
            continue
        if result := stored.get(case.name, key):
            results[case.name] = result
            lines = report.describe(case, result)
            print(f"{case.name} ({time.monotonic() - start:.0f} s)", *lines, sep="\n    ", flush=True)
    print(*report.summarize(cases, results), *(f"FAILED: {name}" for name in failed), sep="\n")
    missing = [case.name for table in TABLES for case in table.cases if case.name not in results]
    if not arguments.quick and (arguments.partial or not missing):
        report.write_plot(ROOT / "docs/race.svg", results)
        report.write_tables(ROOT, conditions(arguments), results)
        print("Wrote docs/performance.md, docs/race.svg and README.md")
    elif not arguments.quick:
        print(f"The documents are unchanged, since these have no result: {', '.join(missing)}")
    return not failed


def parse_arguments() -> argparse.Namespace:
    names = ", ".join(case.name for case in CASES)
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--llama-bin", type=program_folder, metavar="DIR", help="llama.cpp's llama-server and llama-batched-bench")
    add("--ik-bin", type=program_folder, metavar="DIR", help="the same of ik_llama.cpp")
    add("--avx2-llama-bin", type=program_folder, metavar="DIR", help="on a CPU with AVX-512: llama.cpp for AVX2 only")
    add("--avx2-ik-bin", type=program_folder, metavar="DIR", help="the same of ik_llama.cpp")
    add(
        "--files",
        type=Path,
        default=Path(),
        metavar="DIR",
        help="GGUF files, named like SmolLM2-1.7B-Instruct-Q4_K_M.gguf. CTranslate2's models are converted into it",
    )
    add("--prompts", default="chat", help="a built-in set, or a file as for `sametoken bench`")
    add("--long-prompts", default="long", help="the same, for T5 and the divergences")
    add("--audio", type=Path, nargs="+", default=[], metavar="FILE", help="English recordings, in place of espeak-ng's")
    add("--threads", type=int, default=min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity())))
    add("--results", type=Path, default=ROOT / "benchmark-results.json", metavar="FILE")
    add("--only", nargs="+", metavar="CASE", help=f"measure these again, with * for any text: {names}, baseline-*")
    add("--baseline", metavar="COMMIT", help="first race this commit too, and print the result")
    add("--note", default="", help="sentences for the page about the machine, the builds and the inputs")
    add("--partial", action="store_true", help="write the documents even if cases are missing")
    add("--quick", action="store_true", help="try each case once at a tiny size, and keep and write nothing")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    # This checkout is what is measured, by workers and servers too, whichever copy is installed.
    sys.path.insert(0, str(SOURCE))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        os.environ["SAMETOKEN_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        cases = list(CASES)
        if arguments.baseline:
            cases = baseline_cases(*stack.enter_context(checked_out(arguments.baseline))) + cases
        if unknown := [each for each in arguments.only or () if not fnmatch.filter([c.name for c in cases], each)]:
            sys.exit(f"There is no case {unknown[0]}. --help lists them")
        if arguments.quick:
            cases = [replace(case, workload=case.workload.shortened(), repeats=1, starts=1, bars={}) for case in cases]
            arguments.results = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "results.json"
        sys.exit(not run(arguments, cases))


if __name__ == "__main__":
    main()
