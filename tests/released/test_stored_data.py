"""What users stored with each release still opens."""

import json
import pickle
import shutil
from dataclasses import replace

import pyarrow.parquet
import pytest

from sametoken import LLM, Transcriber
from tests.released.observations import JOB_FLAGS, RECORDS
from tests.released.observations_e380c1d import JOB_FLAGS as LATER_FLAGS

LATER = RECORDS.with_name("e380c1d")


def read(path):
    if path.suffix == ".parquet":
        return list(map(json.loads, pyarrow.parquet.read_table(path)["sametoken"].to_pylist()))
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def results(records):
    return [{name: value for name, value in record.items() if name != "sametoken"} for record in records]


@pytest.fixture
def here(folder, monkeypatch):
    """A working directory with the tiny model in `model`, as the stored manifests name it."""
    monkeypatch.chdir(folder.parent)
    return folder.parent


@pytest.mark.parametrize("name", JOB_FLAGS)
def test_a_half_done_job_of_the_first_release_keeps_its_rows_goes_on_and_replays(run, checkpoint, tmp_path, name):
    lines = (RECORDS / f"{name}-job-output.jsonl").read_bytes().splitlines(keepends=True)
    num_done, output, fresh = len(lines) // 2, tmp_path / "out.jsonl", tmp_path / "fresh.jsonl"
    output.write_bytes(b"".join(lines[:num_done]) + lines[num_done][:200])  # killed within a write
    model = checkpoint("llama") if name == "tiny" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    command = ("batch", model, RECORDS / f"{name}-job-input.jsonl", *JOB_FLAGS[name], "-o")
    assert f"{num_done} already there" in run(*command, output).err
    assert output.read_bytes().startswith(b"".join(lines[:num_done]))
    run(*command, fresh)
    assert results(read(output)[num_done:]) == results(read(fresh)[num_done:])
    replayed = run("verify", "--replay", output, "--rows", 99, "--json")
    rows = [json.loads(line)["row"] for line in replayed.out.splitlines()]
    assert (replayed.code, rows[-1] > num_done, name == "tiny" or rows[0] == 1) == (0, True, True)


@pytest.mark.parametrize("name", LATER_FLAGS)
def test_a_half_done_job_of_the_second_release_keeps_its_rows_goes_on_and_replays(run, here, name):
    stem, suffix = name.split(".")
    (half,), (source,) = LATER.glob(f"{stem}-half.*"), LATER.glob(f"{stem}-input.*")
    shutil.copy(half, half.name.replace("-half", ""))
    command, kept = ("batch", "model", source, *LATER_FLAGS[name], "-o"), read(half)
    assert f"{len(kept)} already there" in run(*command, name).err
    run(*command, fresh := here / f"fresh.{suffix}")
    mixed = read(here / name)
    assert (mixed[: len(kept)], results(mixed[len(kept) :])) == (kept, results(read(fresh)[len(kept) :]))
    assert f"{len(mixed)} already there" in run(*command, name).err
    num_completed = sum("usage" in json.dumps(record) for record in mixed)
    replayed = run("verify", "--replay", name, "--rows", 99)
    assert (replayed.code, f"{num_completed} of {num_completed} rows" in replayed.out) == (0, True), replayed.out


@pytest.mark.parametrize("name", LATER_FLAGS)
def test_a_whole_output_of_the_second_release_replays_is_left_alone_and_serves_reuse(run, here, name):
    stem, suffix = name.split(".")
    whole, (source,) = LATER / f"{stem}-whole.{suffix}", LATER.glob(f"{stem}-input.*")
    assert run("verify", "--replay", whole, "--rows", 99).code == 0
    command = ("batch", "model", source, *LATER_FLAGS[name], "-o")
    assert f"{len(read(whole))} already there" in run(*command, shutil.copy(whole, name)).err
    assert (here / name).read_bytes() == whole.read_bytes()
    assert " reused" in run(*command, f"reused.{suffix}", "--reuse", whole).err
    run(*command, f"fresh.{suffix}")
    assert (here / f"reused.{suffix}").read_bytes() == (here / f"fresh.{suffix}").read_bytes()


def test_an_output_of_the_first_release_serves_reuse(run, here):
    command = ("batch", "model", RECORDS / "tiny-job-input.jsonl", *JOB_FLAGS["tiny"], "-o")
    assert "10 reused" in run(*command, "reused.jsonl", "--reuse", RECORDS / "tiny-job-output.jsonl").err
    run(*command, "fresh.jsonl")
    assert (here / "reused.jsonl").read_bytes() == (here / "fresh.jsonl").read_bytes()


def test_pickled_requests_and_results_open_and_equal_new_ones(checkpoint, whisper):
    stored = pickle.loads((RECORDS / "objects.pickle").read_bytes())
    with LLM(checkpoint("llama")) as llm:
        assert llm.generate(stored["prompt"], stored["params"]) == [stored["delta"].completion]
        assert llm.score(stored["prompt"]) == [stored["score"]]
    with Transcriber(whisper()) as transcriber:
        (heard,) = transcriber.transcribe(stored["sound"], timestamps=False, vad=False)
    assert replace(heard, notices=()) == stored["transcript"]  # that release gave no notices
