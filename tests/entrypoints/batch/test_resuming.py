import fcntl
import json
import random
import resource
import subprocess
import sys

import numpy as np
import psutil
import pytest

from sametoken import LLM, SamplingParams
from sametoken.ray import Generate
from tests.support.checkpoints import EOS
from tests.support.server import wait_until

NUM_ROWS = 400


class Job:
    def __init__(self, model, folder):
        self.model, self.source = model, folder / "in.jsonl"
        self.rows = [{"id": n, "prompt": f"Row {n} é", "max_tokens": 1 + n * 7 % 90} for n in range(NUM_ROWS)]
        self.rows[3]["prompt"] = ""
        self.save(self.source, self.rows)
        assert self.start(folder / "whole.jsonl").wait() == 1
        self.whole = (folder / "whole.jsonl").read_bytes()

    def save(self, path, rows):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def arguments(self, output, *flags, source=None, model=None):
        return ["batch", model or self.model, source or self.source, "-o", output, "--temperature", 1, *flags]

    def start(self, output, *flags, **options):
        command = [sys.executable, "-m", "sametoken", *map(str, self.arguments(output, *flags))]
        return subprocess.Popen(command, **options)


@pytest.fixture(scope="module")
def job(checkpoint, tmp_path_factory):
    return Job(checkpoint(), tmp_path_factory.mktemp("job"))


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def test_a_job_that_is_killed_again_and_again_ends_with_the_same_bytes(job, output):
    draw = random.Random(0)
    for goal in sorted(draw.sample(range(len(job.whole) // 2), 4)):
        process = job.start(output, "--max-num-seqs", draw.randint(1, 4), "--threads", draw.randint(1, 2))
        wait_until(lambda goal=goal: size_of(output) > goal)
        process.kill()
        assert process.wait() == -9
        output.write_bytes(output.read_bytes()[: -draw.randrange(1, 600)])  # as if within a write
    assert job.start(output).wait() == 1
    assert output.read_bytes() == job.whole


@pytest.mark.parametrize("tail", [b"", b'{"same', b"\0" * 50])
def test_a_first_line_that_was_cut_or_never_reached_the_disk_is_written_again(run, job, output, tail):
    output.write_bytes(tail)
    run(*job.arguments(output))
    assert output.read_bytes() == job.whole
    assert f"{NUM_ROWS} already there, 1 failed" in run(*job.arguments(output)).err


def test_a_full_disk_is_named_and_the_job_resumes(run, job, output):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = job.start(output, preexec_fn=limit, stderr=subprocess.PIPE, text=True)
    assert "run the command again" in process.communicate()[1]
    assert (process.returncode, size_of(output)) == (2, 100_000)
    run(*job.arguments(output))
    assert output.read_bytes() == job.whole
    assert "No space left on device" in run(*job.arguments("/dev/full")).err


def test_another_jobs_output_is_never_touched(run, job, output, checkpoint, tmp_path):
    half, changed = job.whole[: len(job.whole) // 2], job.save(tmp_path / "other.jsonl", job.rows[:-1])
    lines = half.splitlines(keepends=True)
    for contents, arguments, message in [
        (half, job.arguments(output, source=changed), "another input"),
        (half, job.arguments(output, "--seed", 1), "other settings"),
        (half, job.arguments(output, model=checkpoint(seed=1)), "another model fingerprint"),
        (half[:100], job.arguments(output, "--seed", 1), "not this job's"),
        (b"my notes", job.arguments(output), "not this job's"),
        (b"".join(lines[:2] + lines[3:]), job.arguments(output), "damaged at row 3: it is missing"),
        (half.replace(b'"version": 2', b'"version": 9'), job.arguments(output), "version 9"),
        (half, job.arguments(output, "--reuse", output), "both read and written"),
    ]:
        output.write_bytes(contents)
        result = run(*arguments)
        assert (result.code, message in result.err, output.read_bytes() == contents) == (2, True, True), result.err
    with open(output) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job is writing" in run(*job.arguments(output)).err


def test_reuse_computes_only_what_changed_and_gives_the_bytes_of_a_fresh_run(run, job, output, checkpoint, tmp_path):
    rows = [{**row, "note": "new"} for row in job.rows]
    rows[3]["prompt"], rows[8]["max_tokens"] = "Mended", 2
    source, old, fresh = job.save(tmp_path / "mended.jsonl", rows), tmp_path / "old.jsonl", tmp_path / "fresh.jsonl"
    old.write_bytes(job.whole[:-20])
    assert f"{NUM_ROWS - 3} reused" in run(*job.arguments(output, "--reuse", old, source=source)).err
    assert run(*job.arguments(fresh, source=source)).code == 0
    assert output.read_bytes() == fresh.read_bytes()
    source = job.save(source, rows[:3])
    for name, options in {"seed": {}, "model": {"model": checkpoint(seed=1)}}.items():
        flags = ["--reuse", old, "--seed", int(name == "seed")]
        assert "reused" not in run(*job.arguments(tmp_path / name, *flags, source=source, **options)).err


def test_two_ray_workers_give_the_same_bytes_although_one_is_killed(job, output):
    process = job.start(output, "--ray", "--workers", 2, "--max-num-seqs", 1, "--draft", "none")
    try:
        wait_until(lambda: size_of(output) or process.poll() is not None, 300)
        workers = [
            each for each in psutil.Process(process.pid).children(True) if "ray::Worker" in " ".join(each.cmdline())
        ]
        assert len(workers) == 2
        sockets = [each for child in psutil.Process(process.pid).children(True) for each in child.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {
            "127.0.0.1",
            "::ffff:127.0.0.1",
            "::1",
        }
        workers[0].kill()
        assert size_of(output) < len(job.whole) / 2
        assert process.wait(300) == 1
    finally:
        process.terminate()
    assert output.read_bytes() == job.whole


def test_the_callable_for_map_batches_answers_as_the_library_does(checkpoint):
    params = SamplingParams(max_tokens=5, temperature=1, stop=["zz"], logit_bias={4: 1.0})
    batch = {"text": np.array(["a", "b" * 300, "c"]), "params": np.array([None, {"seed": 2}, {"seed": 3.0}])}
    batch["temperature"] = np.array([12.5, 12.5, 12.5])
    batch["day"] = np.array(["2001-02-03"] * 3, "datetime64[D]")
    result = Generate(checkpoint(), params, template="Say {text}", threads=1)(batch)
    with LLM(checkpoint()) as llm:
        (expected,) = llm.chat([{"role": "user", "content": "Say c"}], SamplingParams(**vars(params) | {"seed": 3}))
    assert (result["generated_text"][2], result["logprobs"][2].tolist()) == (expected.text, expected.logprobs)
    assert [bool(error) for error in result["error"]] == [False, True, False]
    assert result["text"] is batch["text"]


def test_a_seed_column_tells_the_callables_equal_rows_apart_with_a_template_too(checkpoint):
    generate = Generate(checkpoint(), SamplingParams(max_tokens=5, temperature=1), template="Say {text}", threads=1)

    def logprobs(**columns):
        return [each.tolist() for each in generate({"text": ["a"] * 2, **columns})["logprobs"]]

    nested = [{"seed": 1}, {"seed": 2}]
    assert logprobs(seed=np.array([1, 2])) == logprobs(params=nested) != logprobs()
    assert logprobs(seed=np.array([1.0, 2.0]), params=[{"seed": None}, None]) == logprobs(params=nested)
    assert logprobs(seed=[3, 4], params=nested) == logprobs(params=nested)
    assert logprobs(seed=["sunflower", None]) == logprobs()


def test_the_callable_carries_a_temp_column_and_fails_a_misspelt_setting(checkpoint):
    batch = {"prompt": ["a"] * 3, "temp": [1.5, 21, 1], "max_new_tokens": [None, None, 3]}
    result = Generate(checkpoint(), SamplingParams(max_tokens=2), threads=1)(batch)
    assert [bool(error) for error in result["error"]] == [False, False, True]


def test_the_callable_fails_a_row_that_is_cut_off_and_reads_its_system_message(checkpoint):
    choice = {"choice": np.array(["positively so"]), "max_tokens": 2}
    batch = {"prompt": np.array(["a"] * 3), "system": np.array([None, None, "Hm"])}
    batch["params"] = np.array([{"logit_bias": {str(EOS): -99}}, choice, {"max_tokens": 3}])
    result = Generate(checkpoint(), threads=1)(batch)
    assert ["cut off" in error for error in result["error"]] == [True, True, False]
    with LLM(checkpoint()) as llm:
        messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "a"}]
        assert result["logprobs"][2].tolist() == llm.chat(messages, SamplingParams(max_tokens=3))[0].logprobs


def test_the_callable_with_no_limit_continues_a_text_to_the_end_of_the_context(checkpoint):
    generate = Generate(checkpoint(), SamplingParams(max_tokens=None, ignore_eos=True), raw=True, max_model_len=40)
    assert len(generate({"prompt": [[5, 6]]})["generated_token_ids"][0]) == 38
