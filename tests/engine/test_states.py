"""Recurrent layers' states: snapshots, slots and drafts."""

import pytest

from sametoken import LLM, SametokenError
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.models.loaded_model import LoadedModel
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


@pytest.fixture
def llm(checkpoint):
    with LLM(checkpoint("qwen3.5"), draft=None) as llm:
        yield llm


def num_rows(passes):
    return sum(len(span.token_ids) for spans in passes for span in spans)


def num_snapshots(llm):
    return llm._engine.client.call(lambda core: len(core.runner.cache.states.pool._page_by_key))


@pytest.mark.parametrize("is_drafted", [False, True])
@pytest.mark.parametrize(("prompt_length", "reply_length"), [(100, 1), (97, 47), (79, 114), (10, 150)])
def test_a_second_turn_computes_its_new_tokens_and_at_most_64_others(llm, prompt_length, reply_length, is_drafted):
    """A template may repeat the reply, trim its end, or drop it with the last few tokens of the prompt."""
    prompt, new = random_prompt(prompt_length), random_prompt(20, 1)
    (first,) = llm.generate(prompt, exactly(reply_length))
    whole = prompt + first.token_ids
    for kept in (whole, whole[:-3], prompt[:-6]):
        with with_drafter(llm, ScriptedDrafter([first]), draft_tokens=15 * is_drafted) as engine:
            assert engine.generate(prompt, exactly(reply_length)) == [first]
            assert num_snapshots(engine) <= 3
            passes = record_spans(engine)
            assert engine.generate(kept + new, exactly(1)) == alone(llm, [kept + new], exactly(1))
            assert num_rows(passes) <= len(new) + 64


def test_a_full_batch_of_conversations_keeps_the_ends_of_its_prompts(llm):
    prompts = [random_prompt(50, seed) for seed in range(64)]
    llm.generate(prompts, exactly(80))
    second = llm.generate([[*prompt[:-4], 5] for prompt in prompts], exactly(1))
    assert {each.stats.cached_tokens for each in second} == {32}


def test_a_conversation_resumes_its_last_turn(llm):
    chat = llm.conversation()
    first = chat.chat("a long question " * 8, exactly(60))
    second = chat.chat("more", exactly(4))
    assert second.stats.cached_tokens >= len(first.prompt_token_ids) + 60 - 64
    assert [second] == alone(llm, [second.prompt_token_ids], exactly(4))


def test_a_batch_reads_its_shared_start_at_most_three_times(llm):
    prompts = [random_prompt(160) + random_prompt(60, seed + 1) for seed in range(8)]
    with vary(llm, max_num_batched_tokens=100) as engine:
        passes = record_spans(engine)
        assert engine.generate(prompts, exactly(1)) == alone(llm, prompts, exactly(1))
    assert num_rows(passes) <= 3 * 160 + 8 * 60


def test_a_draft_is_cut_to_the_length_of_the_log(checkpoint):
    with LLM(checkpoint("qwen3.5"), draft=checkpoint("qwen3.5"), draft_tokens=40) as llm:
        expected = alone(llm, [random_prompt(9)], exactly(70))
        assert llm.generate(random_prompt(9), exactly(70)) == expected
        with with_drafter(llm, ScriptedDrafter(expected), draft_tokens=40) as engine:
            passes = record_spans(engine)
            assert engine.generate(random_prompt(9), exactly(70)) == expected
    assert max(span.state.num_replayed for (span,) in passes) == 15


def test_with_the_fewest_slots_sequences_wait_their_turn(llm, monkeypatch):
    prompts = [random_prompt(70) + random_prompt(seed, seed) for seed in range(6)]
    expected = alone(llm, prompts, exactly(40))
    monkeypatch.setattr("sametoken.runtime.cache_size._STATES_SHARE_OF_CACHE", 0)
    with vary(llm) as engine:
        passes = record_spans(engine)
        assert engine.generate(prompts, exactly(40)) == expected
        assert_idle(engine)
    assert max(map(len, passes)) == 2


def test_a_failed_pass_leaves_no_snapshot(llm, caplog):
    failures = [MemoryError()]

    def fail_once(spans):
        if failures:
            raise failures.pop()

    record_spans(llm, fail_once)
    assert llm.generate(random_prompt(80), exactly(3))[0].error
    caplog.clear()
    assert_idle(llm)
    assert num_snapshots(llm) == 0
    assert llm.generate(random_prompt(80), exactly(3)) == alone(llm, [random_prompt(80)], exactly(3))


def test_too_little_memory_for_the_states_is_found_before_loading(llm, checkpoint, monkeypatch):
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda self: llm._engine.models.target.num_bytes + 1)
    monkeypatch.setattr(LoadedModel, "load", None)
    with pytest.raises(SametokenError, match=r"the weights and states of .* need"):
        LLM(checkpoint("qwen3.5"))
