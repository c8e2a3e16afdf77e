import asyncio
import contextlib
import inspect
import time

import pytest

from sametoken import LLM, AsyncLLM, SametokenError
from tests.support.calls import count_calls
from tests.support.checkpoints import build_model
from tests.support.engines import assert_idle, exactly, random_prompt, record_spans

PROMPT, MESSAGES = random_prompt(20), [{"role": "user", "content": "Hello"}]
SAMPLED = exactly(12, temperature=1, seed=0, top_logprobs=2)


@pytest.fixture
def within(checkpoint):
    """Runs a coroutine function with an `AsyncLLM`, which must then be idle."""

    def within(scenario):
        async def main():
            async with AsyncLLM(checkpoint("llama"), draft=checkpoint("llama", noise=0.08)) as llm:
                result = await scenario(llm)
                assert_idle(llm)
            return result

        return asyncio.run(asyncio.wait_for(main(), 120))

    return within


def test_it_takes_llms_options_and_its_methods_take_llms_arguments():
    assert inspect.signature(AsyncLLM) == inspect.signature(LLM)
    for name in ("generate", "chat", "score", "stream", "load_weights"):
        assert inspect.signature(getattr(AsyncLLM, name)).parameters == inspect.signature(getattr(LLM, name)).parameters


def test_every_method_gives_what_llm_gives(within, llm):
    async def scenario(ours):
        assert await ours.generate([PROMPT, "the"], SAMPLED) == llm.generate([PROMPT, "the"], SAMPLED)
        options = {"continue_final_message": True}
        assert await ours.chat(MESSAGES, SAMPLED, **options) == llm.chat(MESSAGES, SAMPLED, **options)
        assert await ours.score("in", " the end", top_logprobs=1) == llm.score("in", " the end", top_logprobs=1)
        assert await ours.generate([]) == []
        deltas, (whole,) = [delta async for delta in ours.stream(MESSAGES, SAMPLED)], llm.chat(MESSAGES, SAMPLED)
        assert (deltas[-1].completion, "".join(delta.text for delta in deltas)) == (whole, whole.text)
        assert len(deltas) > 1
        assert (ours.fingerprint, ours.tokenize("the")) == (llm.fingerprint, llm.tokenize("the"))
        await ours.load_weights(build_model("llama", seed=1).state_dict())
        assert await ours.generate(PROMPT, SAMPLED) != llm.generate(PROMPT, SAMPLED)

    within(scenario)


def test_tasks_share_batches_and_the_loop_runs_meanwhile(within, llm):
    prompts = [random_prompt(5 + i, i) for i in range(8)]

    async def scenario(ours):
        passes, ticks = record_spans(ours, lambda spans: time.sleep(0.01)), 0
        work = asyncio.gather(*(ours.generate(prompt, SAMPLED) for prompt in prompts))
        while not work.done():
            await asyncio.sleep(0)
            ticks += 0 < len(passes) < 3
        assert max(map(len, passes)) > 1
        assert ticks
        return [completion for (completion,) in await work]

    assert within(scenario) == llm.generate(prompts, SAMPLED)


@pytest.mark.parametrize("how", ["generate", "stream"])
def test_cancelling_a_task_frees_its_sequences(within, llm, how):
    async def scenario(ours):
        async def read_stream():
            async for _ in ours.stream(PROMPT, exactly(230, n=3)):
                pass

        passes = record_spans(ours, lambda spans: time.sleep(0.02))
        task = asyncio.create_task(ours.generate([PROMPT] * 99, exactly(230)) if how == "generate" else read_stream())
        while len(passes) < 2:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert_idle(ours)
        return await ours.generate(PROMPT, SAMPLED)

    assert within(scenario) == llm.generate(PROMPT, SAMPLED)


@pytest.mark.parametrize("is_closed", [True, False])
def test_leaving_a_stream_frees_its_sequences(within, is_closed):
    async def scenario(ours):
        record_spans(ours, lambda spans: time.sleep(0.02))
        if is_closed:
            async with contextlib.aclosing(ours.stream(PROMPT, exactly(230))) as deltas:
                await anext(deltas)
        else:
            async for _ in ours.stream(PROMPT, exactly(230)):
                break
            await asyncio.sleep(0.01)  # the loop closes a dropped generator in a task of its own

    within(scenario)


def test_bad_input_and_a_closed_model_are_errors(checkpoint):
    async def main():
        async with AsyncLLM(checkpoint("llama")) as llm:
            with pytest.raises(SametokenError, match="prompt 1: it is empty"):
                await llm.generate(["fine", ""])
            with pytest.raises(SametokenError, match="the prompt: it is empty"):
                await anext(llm.stream(""))
            passes = record_spans(llm, lambda spans: time.sleep(0.02))
            task = asyncio.create_task(llm.generate(PROMPT, exactly(230)))
            while not passes:
                await asyncio.sleep(0.001)
        assert (await task)[0].error == "the model is closed"
        with pytest.raises(SametokenError, match="closed"):
            await llm.generate(PROMPT)

    asyncio.run(asyncio.wait_for(main(), 120))


def test_one_model_serves_one_event_loop_after_another(checkpoint):
    with AsyncLLM(checkpoint("llama")) as llm:
        assert asyncio.run(llm.generate(PROMPT, SAMPLED)) == asyncio.run(llm.generate(PROMPT, SAMPLED))


def test_a_step_wakes_the_event_loop_once_for_all_its_streams(within, monkeypatch):
    async def scenario(llm):
        async def read(seed):
            return [delta async for delta in llm.stream(random_prompt(20, seed), exactly(40))]

        steps = count_calls(monkeypatch, llm._engine.client, "_step")
        wakes = count_calls(monkeypatch, asyncio.get_running_loop(), "call_soon_threadsafe")
        await asyncio.gather(*map(read, range(8)))
        assert 0 < len(wakes) <= len(steps) + 8  # each prompt is also prepared on another thread

    within(scenario)
