from sametoken import Prompt
from sametoken.backends.cache_spec import AttentionSpec, CacheLayout, Heads
from sametoken.engine.kv_cache import KVCacheManager
from sametoken.engine.page_pool import PagePool
from sametoken.engine.sequence import TokenSequence
from tests.support.engines import alone, assert_idle, exactly, random_prompt, record_spans, vary


def cached(llm, prompt, params=None):
    """The cached count, once the result is known to equal a cold run."""
    completions = llm.generate([prompt], params or exactly(1))
    assert completions == alone(llm, [prompt], params or exactly(1))
    return completions[0].stats.cached_tokens


def test_two_cached_tokens_and_three_new_ones_equal_a_five_token_prefill(llm):
    cached(llm, [5, 6])
    passes = record_spans(llm)
    assert cached(llm, [5, 6, 7, 8, 9], exactly(6)) == 2
    assert passes[0][0].token_ids == [7, 8, 9]


def test_a_prompt_of_whole_pages_answers_the_same_twice(llm):
    assert [cached(llm, random_prompt(32), exactly(8)) for _ in range(2)] == [0, 16]


def test_the_same_tokens_at_other_positions_share_no_pages(llm):
    tokens = random_prompt(40)
    shifted = Prompt(tokens, position_ids=range(5, 45))
    assert [cached(llm, prompt) for prompt in (tokens, shifted, shifted)] == [0, 0, 32]
    assert cached(llm, Prompt(tokens, position_ids=range(40))) == 32


def test_the_same_page_after_another_prefix_is_not_shared(llm):
    page = random_prompt(17)
    assert [cached(llm, random_prompt(16, seed) + page) for seed in (1, 2)] == [0, 0]


def test_text_that_tokenises_differently_when_sent_back_reuses_the_common_prefix(llm):
    prompt, (letter,) = "One turn, long enough to fill a page or two: ", llm.tokenize("t", add_special_tokens=False)
    (first,) = llm.generate(prompt, exactly(20, logit_bias={letter: 99}))
    resent = llm.tokenize(prompt + first.text + " and more")
    assert resent[: len(first.prompt_token_ids) + 20] != first.prompt_token_ids + first.token_ids
    assert 16 <= cached(llm, resent, exactly(8)) <= len(first.prompt_token_ids)


def test_prompts_submitted_together_compute_their_shared_prefix_once(llm):
    prompts = [[*random_prompt(48), last] for last in range(5, 10)]
    passes = record_spans(llm)
    completions = llm.generate(prompts, exactly(4))
    assert completions == alone(llm, prompts, exactly(4))
    assert [completion.stats.cached_tokens for completion in completions] == [0, 48, 48, 48, 48]
    assert sum(len(span.token_ids) for span in passes[0]) == 48 + 5


def test_the_longest_idle_prefix_is_evicted_first(llm):
    old, recent, new = (random_prompt(32, seed) for seed in range(3))
    with vary(llm, cache_tokens=80) as small:
        assert [cached(small, prompt) for prompt in (old, recent, [*new, 5], [*recent, 5], old)] == [0, 0, 0, 32, 0]
        assert_idle(small)


def test_the_prefix_cache_can_be_turned_off(llm):
    with vary(llm, prefix_cache=False) as uncached:
        assert [cached(uncached, random_prompt(40)) for _ in range(2)] == [0, 0]


def test_idle_prefixes_stop_taking_new_memory_at_their_limit():
    layout = CacheLayout([AttentionSpec("layer", Heads(1, 1, 2))])
    cache = KVCacheManager(layout, [PagePool(1000, max_idle=10)], prefix_cache=True)
    for seed in range(50):
        table = cache.new_table(TokenSequence(random_prompt(32, seed), None, None))
        assert cache.reserve(table, 32)
        assert max(table.pages[0]) < 12
        table.num_computed = 32
        cache.release(table)
