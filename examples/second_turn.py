"""A second turn on a warm cache equals a cold run on the same tokens."""

from sametoken import LLM, SamplingParams

NAME, params = "HuggingFaceTB/SmolLM2-135M-Instruct", SamplingParams(max_tokens=12)

with LLM(NAME) as llm:
    conversation = llm.conversation()
    conversation.generate("Hello my name is", params)
    warm = conversation.generate("Today", params)
    print(llm.detokenize(conversation.token_ids))
with LLM(NAME, draft=None, prefix_cache=False) as llm:
    assert llm.generate(warm.prompt_token_ids, params) == [warm]
print(f"{warm.stats.cached_tokens} of the second turn's {len(warm.prompt_token_ids)} tokens came from the cache")
