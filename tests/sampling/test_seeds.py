import numpy as np
import pytest
from scipy import stats

from sametoken import LLM, SamplingParams
from tests.support.engines import alone, exactly

PROMPT = [5, 6, 7]
ALLOWED = [10, 20, 30]


def test_a_seed_gives_the_same_text_alone_and_beside_unseeded_requests(llm):
    seeded, unseeded = exactly(20, temperature=1, seed=7), exactly(20, temperature=1)
    first, middle, last = llm.generate([PROMPT] * 3, [unseeded, seeded, unseeded])
    assert [middle] == alone(llm, [PROMPT], seeded)
    assert first.token_ids != last.token_ids
    assert [first] == llm.generate(PROMPT, exactly(20, temperature=1, seed=first.seed))


def test_n_gives_independent_repeatable_choices_and_the_stream_outlasts_the_first(llm):
    params = SamplingParams(temperature=1, seed=1, n=3, stop_token_ids=range(20), max_tokens=200)
    choices, deltas = llm.generate(PROMPT, params), list(llm.stream(PROMPT, params))
    assert len({len(choice.token_ids) for choice in choices}) == 3
    for index, choice in enumerate(choices):
        own = [delta for delta in deltas if delta.index == index]
        assert [delta.completion for delta in own] == [None] * (len(own) - 1) + [choice]
        assert [logprob for delta in own for logprob in delta.logprobs] == choice.logprobs
    assert llm.generate([[9], PROMPT], params)[3:] == choices


def test_one_seed_over_similar_prompts_gives_independent_samples(llm):
    """At this temperature the model hardly matters, so shared noise would pick one token every time."""
    prompts = [[5, a, b] for a in range(2, 52) for b in range(2, 62)]
    tokens = [c.token_ids[0] for c in llm.generate(prompts, exactly(1, temperature=1e4, seed=0))]
    assert stats.chisquare(np.bincount(tokens, minlength=301)).pvalue > 0.001


@pytest.mark.parametrize("use_draft", [False, True])
def test_sampled_frequencies_match_the_targets_distribution(checkpoint, use_draft):
    """All 27 outputs of three tokens from a vocabulary cut to three, against the probabilities that `score` gives."""
    bias = {token: -np.inf for token in range(301) if token not in ALLOWED}
    outputs = [[a, b, c] for a in ALLOWED for b in ALLOWED for c in ALLOWED]
    with LLM(checkpoint("llama"), draft=checkpoint("llama", noise=0.5) if use_draft else None, draft_tokens=1) as llm:
        samples = llm.generate(
            [PROMPT] * 4000, [exactly(3, temperature=2, seed=i, logit_bias=bias) for i in range(4000)]
        )
        scores = llm.score([PROMPT] * 27, outputs, top_logprobs=301)
    weights = np.exp([[[row[token] / 2 for token in ALLOWED] for row in score.top_logprobs] for score in scores])
    chances = (np.exp(np.array([score.logprobs for score in scores]) / 2) / weights.sum(-1)).prod(-1)
    counts = np.bincount([outputs.index(sample.token_ids) for sample in samples], minlength=27)
    assert stats.chisquare(counts, chances * 4000).pvalue > 0.001
    fates = {sample.stats.accepted for sample in samples if sample.stats.drafted}
    assert fates == ({0, 1} if use_draft else set())
