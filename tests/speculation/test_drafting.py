import math
from dataclasses import replace

import pytest

from sametoken import LLM, Prompt, SametokenError, SamplingParams
from tests.support.checkpoints import write_tokenizer
from tests.support.engines import ScriptedDrafter, alone, assert_idle, exactly, random_prompt, with_drafter

PROMPT = random_prompt(12)


def drafted(llm, params, *, prompt=PROMPT, wrong=0.0):
    """The completion under a drafter that proposes more than it is asked for, checked against the run alone."""
    expected = alone(llm, [prompt], params)
    longer = alone(llm, [prompt], replace(params, max_tokens=60))
    with with_drafter(llm, ScriptedDrafter(longer, wrong, overshoot=5)) as engine:
        completions = engine.generate([prompt], params)
        assert_idle(engine)
    assert completions == expected
    return completions[0]


@pytest.mark.parametrize("max_tokens", [2, 3, 4])
def test_accepted_drafts_stop_at_max_tokens(llm, max_tokens):
    completion = drafted(llm, exactly(max_tokens))
    assert (len(completion.token_ids), completion.stats.accepted) == (max_tokens, max_tokens - 2)


def test_an_end_token_inside_an_accepted_run_ends_everything_there(llm):
    (whole,) = alone(llm, [PROMPT], exactly(30))
    tokens = whole.token_ids
    assert tokens.index(tokens[3]) == 3
    with with_drafter(llm, ScriptedDrafter([whole])) as engine:
        deltas = list(engine.stream(PROMPT, SamplingParams(stop_token_ids=[tokens[3]], max_tokens=30)))
        (resumed,) = engine.generate(PROMPT + tokens[:7], exactly(3))
    completion = deltas[-1].completion
    assert [token for delta in deltas for token in delta.token_ids] == completion.token_ids == tokens[:4]
    assert "".join(delta.text for delta in deltas) == completion.text == alone(llm, [PROMPT], exactly(3))[0].text
    assert (completion.finish_reason, completion.stats.drafted, completion.stats.accepted) == ("stop", 5, 3)
    assert (resumed.stats.cached_tokens, resumed.token_ids) == (len(PROMPT) + 3, tokens[7:10])


@pytest.mark.parametrize("wrong", [0, 1])
def test_penalties_and_min_tokens_count_committed_tokens(llm, wrong):
    params = SamplingParams(
        min_tokens=17, logit_bias={1: 99}, frequency_penalty=2, repetition_penalty=1.5, max_tokens=40
    )
    completion = drafted(llm, params, wrong=wrong)
    assert (len(completion.token_ids), completion.finish_reason) == (18, "stop")
    assert completion.stats.drafted > 0
    assert completion.stats.accepted == (0 if wrong == 1 else completion.stats.drafted)


def test_a_sliding_window_survives_frequent_rejections(checkpoint):
    with LLM(checkpoint("mistral")) as llm:
        stats = drafted(llm, exactly(40), wrong=0.4).stats
    assert 10 < stats.accepted < stats.drafted - 20


def test_a_draft_longer_than_the_room_left_ends_with_length(checkpoint):
    with LLM(checkpoint("gpt2")) as llm:
        for prompt in (random_prompt(252), Prompt([5, 6], position_ids=[250, 251])):
            completion = drafted(llm, exactly(50), prompt=prompt)
            assert (len(completion.token_ids), completion.finish_reason, completion.stats.accepted) == (4, "length", 2)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, temperature):
    """Shared noise and a correct draft cache, through chunks and with penalties."""
    prompts, params = (
        [random_prompt(n, n) for n in (3, 20, 50)],
        exactly(30, temperature=temperature, presence_penalty=1),
    )
    with LLM(checkpoint("llama"), draft=checkpoint("llama"), draft_tokens=4, max_num_batched_tokens=16) as llm:
        for completion in llm.generate(prompts, params):
            assert completion.stats.accepted == completion.stats.drafted > 15


def test_a_draft_model_recovers_from_its_rejections(checkpoint):
    """It must propose what it would have with no history: a stale cache would lower acceptance and fail no output."""
    with LLM(checkpoint("llama"), draft=checkpoint("llama", noise=0.08), draft_tokens=3) as llm:
        (completion,) = llm.generate(PROMPT, exactly(60))
    with LLM(checkpoint("llama", noise=0.08), draft=None) as draft:
        done, accepted = 1, 0
        while done < 59:
            (guess,) = draft.generate(PROMPT + completion.token_ids[:done], exactly(min(3, 59 - done)))
            pairs = zip(guess.token_ids, completion.token_ids[done:], strict=False)
            right = [*(a == b for a, b in pairs), False].index(False)
            done, accepted = done + right + 1, accepted + right
    assert 0 < completion.stats.accepted == accepted < completion.stats.drafted


@pytest.mark.parametrize(("target_size", "draft_size"), [(301, 288), (288, 301)])
def test_a_draft_with_a_differently_padded_vocabulary_works(checkpoint, target_size, draft_size):
    prompts = [PROMPT, [*PROMPT, target_size - 1]]
    params = exactly(60, temperature=1, seed=0, repetition_penalty=1.1, logit_bias={target_size - 1: 1})
    with LLM(checkpoint("llama", vocab_size=target_size), draft=checkpoint("llama", vocab_size=draft_size)) as llm:
        completions = llm.generate(prompts, params)
        assert completions == alone(llm, prompts, params)
    assert all(completion.stats.accepted for completion in completions)


def test_a_draft_with_another_tokenizer_is_refused_at_load(checkpoint, folder):
    write_tokenizer(folder, reverse=True)
    with pytest.raises(SametokenError, match="tokenizers differ: token 2 is"):
        LLM(checkpoint("llama"), draft=folder)


def test_the_target_goes_on_alone_past_the_drafts_context(checkpoint):
    prompts = [PROMPT, random_prompt(40), Prompt(PROMPT, position_ids=[99, *range(11)])]
    with LLM(checkpoint("llama"), draft=checkpoint("gpt2", max_position_embeddings=20)) as llm:
        completions = llm.generate(prompts, exactly(30))
        assert completions == alone(llm, prompts, exactly(30))
        assert_idle(llm)
    assert [completion.stats.drafted > 0 for completion in completions] == [True, False, False]


@pytest.mark.parametrize("proposal", [[-1], [301], [5, 10**30], [math.nan], ["a"], None])
def test_a_drafter_that_misbehaves_changes_nothing(llm, proposal, caplog):
    drafter = ScriptedDrafter([])
    drafter.propose = lambda limits: dict.fromkeys(limits, proposal)
    with with_drafter(llm, drafter) as engine:
        assert engine.generate(PROMPT, exactly(8)) == alone(llm, [PROMPT], exactly(8))
    assert ("a drafter failed" in caplog.text) == (proposal is None)
    caplog.clear()


def test_lookup_copies_from_the_prompt(smol):
    text = "The committee will meet on the first Tuesday of every month, in the small room behind the library."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    with smol._variant(drafts=["lookup"]) as llm:
        (completion,) = llm.chat(messages, SamplingParams(max_tokens=24))
    assert [completion] == smol.chat(messages, SamplingParams(max_tokens=24))
    assert completion.stats.accepted >= 10
