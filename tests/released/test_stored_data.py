"""What users stored with `d9a106c` still opens."""

import pickle

import pytest

from sametoken import LLM, Transcriber
from tests.released.observations import JOB_FLAGS, RECORDS


@pytest.mark.parametrize("name", JOB_FLAGS)
def test_a_half_finished_job_resumes_to_the_bytes_that_it_would_have_had(run, checkpoint, tmp_path, name):
    whole, output = (RECORDS / f"{name}-job-output.jsonl").read_bytes(), tmp_path / "out.jsonl"
    lines = whole.splitlines(keepends=True)
    num_done = len(lines) // 2
    output.write_bytes(b"".join(lines[:num_done]) + lines[num_done][:200])  # killed within a write
    model = checkpoint("llama") if name == "tiny" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = run("batch", model, RECORDS / f"{name}-job-input.jsonl", "-o", output, *JOB_FLAGS[name])
    assert f"{num_done} already there" in result.err
    assert output.read_bytes() == whole


def test_pickled_requests_and_results_open_and_equal_new_ones(checkpoint, whisper):
    stored = pickle.loads((RECORDS / "objects.pickle").read_bytes())
    with LLM(checkpoint("llama")) as llm:
        assert llm.generate(stored["prompt"], stored["params"]) == [stored["delta"].completion]
        assert llm.score(stored["prompt"]) == [stored["score"]]
    with Transcriber(whisper()) as transcriber:
        assert transcriber.transcribe(stored["sound"], timestamps=False) == [stored["transcript"]]
