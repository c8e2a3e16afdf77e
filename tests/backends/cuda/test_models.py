"""Published models give the CPU's tokens and log-probabilities on a GPU."""

import os

import pytest

from sametoken import LLM, SamplingParams, Transcriber
from tests.support.engines import SMOL
from tests.support.gpu_schedules import large_gpu
from tests.support.whisper import TINY, speak

pytestmark = pytest.mark.slow_cuda

PROMPTS = ["one, two, three, one, two,", "The sky is"]
PARAMS = [
    SamplingParams(max_tokens=5, top_logprobs=3),
    SamplingParams(max_tokens=3, temperature=0.9, top_p=0.9, seed=1, top_logprobs=3),
]


@pytest.mark.parametrize("model", [SMOL, os.environ.get("SAMETOKEN_TEST_GGUF")], ids=["16 bits", "GGUF"])
def test_a_drafted_batch_equals_each_run_alone_on_the_cpu(unchecked_gpu, model):
    if not model:
        pytest.skip("set SAMETOKEN_TEST_GGUF to a file, such as SmolLM2-135M-Instruct-Q4_K_M.gguf")
    with LLM(model, draft=None) as llm:
        expected = [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    with large_gpu(), LLM(model, device=unchecked_gpu, draft="lookup", draft_tokens=3, cache_tokens=256) as llm:
        actual = llm.generate(PROMPTS, PARAMS)
    assert actual == expected
    assert [len(each.logprobs) for each in actual] == [5, 3]
    assert actual[0].stats.accepted


def test_drafted_transcripts_equal_the_cpus(unchecked_gpu):
    """One greedy transcript, and a batch of two sampled ones."""
    clip = speak("Thank you, thank you, thank you.")

    def transcribe(transcriber):
        runs = [([clip], 0), ([clip, clip], 0.4)]
        options = {"language": "en", "vad": False, "timestamps": False, "seed": 0}
        return [each for clips, t in runs for each in transcriber.transcribe(clips, temperatures=t, **options)]

    with Transcriber(TINY, draft=None, max_num_seqs=1) as transcriber:
        expected = transcribe(transcriber)
    assert "thank you" in expected[0].text.lower()
    with large_gpu(), Transcriber(TINY, device=unchecked_gpu, draft="lookup", draft_tokens=3, max_num_seqs=2) as on_gpu:
        actual = transcribe(on_gpu)
    assert actual == expected
    assert any(each.stats.accepted for each in actual)
