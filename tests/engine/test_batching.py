import numpy as np
import pytest
import torch

from sametoken import LLM, Prompt, SamplingParams
from tests.support.checkpoints import edit_tensors
from tests.support.engines import alone, assert_idle, exactly, random_prompt, record_spans, vary


@pytest.mark.parametrize("penalties", [{}, {"repetition_penalty": 1.4, "presence_penalty": 1, "frequency_penalty": 1}])
def test_unequal_prompts_share_steps_and_equal_their_runs_alone(llm, penalties):
    prompts, params = [random_prompt(length, length) for length in (1, 7, 16, 45)], exactly(20, **penalties)
    passes = record_spans(llm)
    assert llm.generate(prompts, params) == alone(llm, prompts, params)
    assert [len(spans) for spans in passes] == [4] * 20


def test_padding_anywhere_equals_the_unpadded_prompt(llm):
    padded = [
        Prompt([1, 1, 5, 6, 7], [0, 0, 1, 1, 1]),
        Prompt(np.array([5, 6, 7, -100]), np.array([True, True, True, False])),
        Prompt(torch.tensor([5, 6, 1, 7]), torch.tensor([1, 1, 0, 1]), torch.tensor([0, 1, -1, 2])),
    ]
    params = exactly(10, temperature=1, seed=3, repetition_penalty=2)
    assert llm.generate(padded, params) == alone(llm, [[5, 6, 7]] * 3, params)


def test_a_long_prompt_is_read_in_chunks_with_logits_for_its_last_row_only(llm):
    with vary(llm, max_num_batched_tokens=16) as chunked:
        passes = record_spans(chunked)
        chunked.generate(random_prompt(40), exactly(2))
    assert [(len(span.token_ids), span.num_logits) for (span,) in passes] == [(16, 0), (16, 0), (8, 1), (1, 1)]


def test_a_waiting_request_joins_as_soon_as_another_ends(llm):
    with vary(llm, max_num_seqs=2) as narrow:
        passes = record_spans(narrow)
        narrow.generate([[5], [6], [7]], [exactly(6), exactly(2), exactly(2)])
    assert [len(spans) for spans in passes] == [2, 2, 2, 2, 1, 1]


def test_cache_pressure_preempts_and_never_shortens(llm):
    prompts = [random_prompt(10, seed) for seed in range(6)]
    with vary(llm, cache_tokens=64) as small:
        completions = small.generate(prompts, exactly(55))
        assert_idle(small)
    assert completions == alone(llm, prompts, exactly(55))
    assert {len(completion.token_ids) for completion in completions} == {55}
    assert sum(completion.stats.preemptions for completion in completions) >= 3


def test_nan_logits_end_that_request_alone(folder):
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][200].fill_(torch.nan) is None)
    params, good = exactly(20, logit_bias={200: -np.inf}), [5, 6, 7]
    with LLM(folder, cache_tokens=96) as llm:
        bad, beside = llm.generate([[200] * 40, good], params)
        (midway,) = llm.generate(good, SamplingParams(logit_bias={200: 99}, max_tokens=9))
        (on_spoiled_pages,) = llm.generate(good, params)
        (score,) = llm.score([5, 6, 200, 7])
        assert [beside, on_spoiled_pages] == alone(llm, [good, good], params)
        assert_idle(llm)
    assert (bad.finish_reason, bad.token_ids, midway.finish_reason, midway.token_ids) == ("error", [], "error", [200])
    assert "NaN" in bad.error
    assert (score.error, np.isnan(score.logprobs).tolist()) == (bad.error, [False, False, True])


def test_a_failed_step_leaves_no_unwritten_page_in_the_cache(llm, caplog):
    failures = [MemoryError("simulated")]

    def fail_once(spans):
        if failures:
            raise failures.pop()

    record_spans(llm, fail_once)
    prompts = [random_prompt(40)] * 2
    assert all("simulated" in completion.error for completion in llm.generate(prompts, exactly(5)))
    assert llm.generate(prompts, exactly(5)) == alone(llm, prompts, exactly(5))
    assert_idle(llm)
    caplog.clear()
