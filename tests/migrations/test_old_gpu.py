"""What the Triton backend of sametoken 0.1 stored. It differs from a CPU's in its manifest and its last bits."""

import json
from pathlib import Path

import pytest

from sametoken import LLM, SametokenError
from tests.released.observations import JOB_FLAGS, RECORDS
from tests.released.observations_e380c1d import JOB_FLAGS as LATER_FLAGS

LATER = RECORDS.with_name("e380c1d")
COMMAND = ("batch", "model", LATER / "chat-input.jsonl", *LATER_FLAGS["chat.jsonl"], "-o")
CAUSE = "an earlier release's GPU backend (NVIDIA H100 with Triton 3.5.0) gave results that no device gives any more"


def from_gpu(source, name, count=None):
    """Writes the whole records of a release's output as its GPU would have, and returns them."""
    lines = [line for line in source.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")][:count]
    records = list(map(json.loads, lines))
    if manifest := records[0]["sametoken"].get("manifest"):
        manifest["settings"]["device"], manifest["parts"]["backend"] = "cuda", "NVIDIA H100 with Triton 3.5.0"
    for record in records:
        if record.get("logprobs"):
            record["logprobs"] = [each - 0.004 for each in record["logprobs"]]
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return records


@pytest.fixture(autouse=True)
def here(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)


def test_its_manifest_is_refused_with_the_reason_before_anything_is_loaded():
    manifest = from_gpu(LATER / "chat-half.jsonl", "out.jsonl")[0]["sametoken"]["manifest"]
    with pytest.raises(SametokenError) as refusal:
        LLM.from_manifest(manifest, model="nowhere/")
    assert CAUSE in str(refusal.value)


def test_its_output_is_neither_replayed_nor_reused_and_says_why(run, caplog):
    from_gpu(LATER / "chat-whole.jsonl", "old.jsonl")
    assert f"cannot be replayed, because {CAUSE}" in run("verify", "--replay", "old.jsonl").err
    assert " reused;" not in run(*COMMAND, "new.jsonl", "--reuse", "old.jsonl").err
    assert f"are not reused, because {CAUSE}" in caplog.text


def test_its_half_done_job_keeps_its_rows_and_goes_on_and_the_new_rows_replay(run, caplog):
    count, before = len(from_gpu(LATER / "chat-half.jsonl", "out.jsonl")), Path("out.jsonl").read_bytes()
    assert f"{count} already there" in run(*COMMAND, "out.jsonl").err
    assert f"the first {count} rows of out.jsonl are kept, but cannot be replayed, because {CAUSE}" in caplog.text
    assert Path("out.jsonl").read_bytes().startswith(before)
    replayed = run("verify", "--replay", "out.jsonl", "--rows", 99)
    assert (replayed.code, f"The first {count} cannot be replayed, because {CAUSE}" in replayed.out) == (0, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 4], "other settings"),
        (["--kv-dtype", "float16"], "kv_dtype was float32"),
        (["--chat-template", "{{ messages[0].content }}"], "another"),
    ],
)
def test_its_job_does_not_go_on_as_another(run, flags, message):
    from_gpu(LATER / "chat-half.jsonl", "out.jsonl")
    before = Path("out.jsonl").read_bytes()
    assert message in run(*COMMAND, "out.jsonl", *flags).err
    assert Path("out.jsonl").read_bytes() == before


def test_its_job_does_not_go_on_with_another_end_token(run):
    records = from_gpu(LATER / "chat-half.jsonl", "out.jsonl")
    records[0]["sametoken"]["manifest"]["parts"]["end_tokens"] = [2]
    Path("out.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    assert "it differs in: end_tokens (was [2], is [1]))" in run(*COMMAND, "out.jsonl").err


def test_a_job_of_the_first_release_is_left_alone_and_the_gpu_is_named_as_a_cause(run):
    from_gpu(RECORDS / "tiny-job-output.jsonl", "out.jsonl", 6)
    before = Path("out.jsonl").read_bytes()
    result = run("batch", "model", RECORDS / "tiny-job-input.jsonl", *JOB_FLAGS["tiny"], "-o", "out.jsonl")
    assert "If the first release made it on a GPU" in result.err
    assert Path("out.jsonl").read_bytes() == before
