"""A sliding-window layer frees the pages that have left its window, and nothing else changes."""

import random

import pytest

from sametoken import LLM, SametokenError, SamplingParams
from sametoken.utils import machine
from tests.support.engines import (
    ScriptedDrafter,
    alone,
    assert_idle,
    exactly,
    random_prompt,
    record_spans,
    vary,
    with_drafter,
)
from tests.support.oracle import assert_agrees, load_oracle


@pytest.fixture
def windowed(checkpoint):
    with LLM(checkpoint("mistral", sliding_window=9), draft=None, cache_tokens=4096) as llm:
        yield llm


def pages_in_use(llm):
    """A list that receives, before each pass, the number for each cache group."""
    pools, counts = llm._engine.client.call(lambda core: core.runner.cache.pools), []
    record_spans(llm, lambda spans: counts.append([pool.num_pages - pool.num_available for pool in pools]))
    return counts


def test_a_window_of_9_generates_220_tokens_in_a_cache_of_96(windowed, checkpoint):
    prompt = random_prompt(20)
    with vary(windowed, cache_tokens=96) as small:
        in_use, (completion,) = pages_in_use(small), small.generate(prompt, exactly(220))
        assert_idle(small)
    assert [completion] == windowed.generate(prompt, exactly(220))
    assert (len(completion.token_ids), completion.stats.preemptions, max(in_use)) == (220, 0, [2])
    assert_agrees(load_oracle(checkpoint("mistral", sliding_window=9)), completion, 1e-4)


@pytest.mark.parametrize("cache_tokens", [32, 96])
def test_a_prompt_longer_than_the_cache_is_read_and_scored_in_chunks(windowed, cache_tokens):
    prompt = random_prompt(230)
    with vary(windowed, cache_tokens=cache_tokens) as small:
        assert small.generate(prompt, exactly(9)) == alone(windowed, [prompt], exactly(9))
        assert small.score(prompt) == windowed.score(prompt)
        assert_idle(small)


def test_a_cache_smaller_than_one_window_still_sets_a_limit(windowed):
    with vary(windowed, cache_tokens=16) as small, pytest.raises(SametokenError, match="whole cache of 16"):
        small.generate([5], exactly(17))


def test_only_the_windowed_layers_of_a_mixed_model_free_pages(checkpoint):
    with LLM(checkpoint("gemma3"), draft=None, cache_tokens=256) as llm:
        in_use = pages_in_use(llm)
        llm.generate([5], exactly(200))
        assert in_use[-1] == [1, 13]
        with vary(llm, cache_tokens=96) as small, pytest.raises(SametokenError, match="whole cache of 96"):
            small.generate([5], exactly(200))


@pytest.mark.parametrize("variant", ["mistral", "gemma3"])
def test_a_prefix_is_reused_although_its_pages_had_left_the_window(checkpoint, variant):
    stem = random_prompt(70)
    with LLM(checkpoint(variant), draft=None) as llm:
        (first,) = llm.generate(stem, exactly(100))
        prompts = [[*stem[:50], 9], [*stem, *first.token_ids, 9]]
        completions = llm.generate(prompts, exactly(20))
        assert completions == alone(llm, prompts, exactly(20))
    assert [each.stats.cached_tokens for each in completions] == [48, 169]


def test_a_hit_is_cut_back_to_where_every_group_has_its_window(checkpoint):
    prompt = random_prompt(100)
    with LLM(checkpoint("gemma3"), draft=None) as llm:
        llm.generate(prompt, exactly(1))

        def evict_last_pages(core):
            window_pool = core.runner.cache.pools[0]
            for page in sorted(window_pool._idle)[4:]:  # those of the tokens from 64 on
                del window_pool._idle[page]
                window_pool.unpublish(page)
                window_pool._free.append(page)

        llm._engine.client.call(evict_last_pages)
        (completion,) = llm.generate(prompt, exactly(20))
        assert [completion] == alone(llm, [prompt], exactly(20))
        assert_idle(llm)
    assert completion.stats.cached_tokens == 64


def test_a_rejected_draft_moves_no_window(windowed):
    prompt = random_prompt(5)
    expected = alone(windowed, [prompt], exactly(220))
    with with_drafter(windowed, ScriptedDrafter(expected, wrong=0.15), cache_tokens=48, draft_tokens=15) as small:
        (completion,) = small.generate(prompt, exactly(220))
        assert_idle(small)
    assert [completion] == expected
    assert 100 < completion.stats.accepted < completion.stats.drafted - 100


def test_a_windowed_draft_model_keeps_up_in_a_small_cache(checkpoint):
    """It drafts for itself, so a wrong page in its own cache would show as a rejection."""
    model = checkpoint("mistral", sliding_window=9)
    with LLM(model, draft=model, quantize="int4", draft_tokens=4, cache_tokens=64) as llm:
        (completion,) = llm.generate(random_prompt(120), exactly(120))
        assert_idle(llm)
    assert completion.stats.accepted == completion.stats.drafted > 90


@pytest.mark.parametrize(("variant", "window"), [("mistral", 2), ("mistral", 9), ("mistral", 17), ("gemma3", 33)])
def test_long_requests_in_a_crowded_cache_equal_their_runs_alone(checkpoint, variant, window):
    draw, stats, model = random.Random(window), [], checkpoint(variant, sliding_window=window)
    with LLM(model, draft=checkpoint(variant, sliding_window=window, noise=0.08)) as llm:
        for _ in range(10):
            stem = random_prompt(150, draw.random())
            prompts = [[*stem[: draw.choice([1, 32, 70, 150])], draw.randrange(2, 9)] for _ in range(6)]
            params = [SamplingParams(max_tokens=draw.randint(1, 90), temperature=1, seed=0) for _ in prompts]
            options = {
                "cache_tokens": draw.choice([32, 48, 64] if variant == "mistral" else [240, 320]),
                "max_num_batched_tokens": draw.choice([7, 40, 512]),
                "draft_tokens": draw.choice([0, 3, 12]),
            }
            with vary(llm, **options) as crowded:
                completions = crowded.generate(prompts, params)
                assert_idle(crowded)
            assert completions == alone(llm, prompts, params)
            stats += [each.stats for each in completions]
    assert any(each.preemptions for each in stats)
    assert any(each.cached_tokens for each in stats)
    assert any(0 < each.accepted < each.drafted for each in stats)


def test_memory_that_windows_do_not_need_goes_to_the_full_layers(checkpoint, monkeypatch):
    def capacity(**layers):
        with LLM(checkpoint("gemma3", max_position_embeddings=4096, **layers), max_num_seqs=2) as llm:
            return llm._engine.client.call(lambda core: core.stats().cache_capacity_tokens)

    monkeypatch.setattr(machine, "available_bytes", lambda: 40_000_000)
    assert capacity() > 1.2 * capacity(sliding_window=4096)


def test_a_shared_start_outlives_the_pages_that_followed_it(checkpoint):
    stem = random_prompt(64)
    with LLM(checkpoint("gemma3", max_position_embeddings=512), draft=None, cache_tokens=512) as llm:
        llm.generate([stem + random_prompt(300, 1)], exactly(100))
        llm.generate(random_prompt(150, 2), exactly(2))
        assert llm.generate(stem + random_prompt(20, 3), exactly(2))[0].stats.cached_tokens == 64
