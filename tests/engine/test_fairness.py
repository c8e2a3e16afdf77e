"""Callers share the engine. Steps are counted, and nothing is timed."""

import random

import pytest

from sametoken import LLM
from sametoken.engine.client import Collector, InlineClient
from sametoken.engine.output_processor import to_completion
from tests.support.engines import alone, exactly, random_prompt


class Stepper:
    """A core that runs only when the test steps it."""

    def __init__(self, llm, **options):
        self.core, self._engine = llm._engine.models.varied(**options).build_core(), llm._engine
        self.client, self.num_steps, self.outputs = InlineClient(self.core), 0, {}
        self.client.on_finish = lambda output: self.outputs.update({output.request: output})

    def add(self, prompts, params):
        requests = self._engine.prompt_requests(prompts, params)
        Collector(self.client).add(requests)
        self.client._advance()
        return requests

    def step(self):
        self.num_steps += self.core.has_work and self.client._advance()

    def finish(self, requests):
        """Their completions, and the steps that they took from now."""
        start = self.num_steps
        while not all(request in self.outputs for request in requests):
            self.step()
        return [to_completion(self.outputs[request]) for request in requests], self.num_steps - start


@pytest.fixture(scope="module")
def roomy(checkpoint):
    with LLM(checkpoint(max_position_embeddings=4096), draft=None, threads=1) as llm:
        yield llm


@pytest.mark.parametrize(
    ("prompt", "params", "options"),
    [
        (random_prompt(5), exactly(30, n=32, temperature=1, seed=0), {"max_num_seqs": 8}),
        (random_prompt(5), exactly(30, n=32, temperature=1, seed=0), {"cache_tokens": 64}),
        (random_prompt(2000), exactly(2), {"max_num_batched_tokens": 64}),
    ],
    ids=["slots", "pages", "rows"],
)
def test_a_small_request_does_not_wait_for_another_callers_large_one(roomy, prompt, params, options):
    engine = Stepper(roomy, **options)
    large = engine.add(prompt, params)
    engine.step()
    small, num_steps = engine.finish(engine.add(random_prompt(6, 1), exactly(2)))
    assert num_steps <= 3
    assert small + engine.finish(large)[0] == alone(roomy, [random_prompt(6, 1), prompt], [exactly(2), params])


def test_a_lone_batch_fills_every_step(roomy):
    engine = Stepper(roomy, max_num_batched_tokens=64)
    assert engine.finish(engine.add([random_prompt(160, n) for n in range(4)], exactly(1)))[1] == 10


def test_callers_that_arrive_together_compute_their_common_prompt_once(roomy):
    engine, prompt = Stepper(roomy, max_num_batched_tokens=64), random_prompt(640)
    results, num_steps = engine.finish([request for n in range(4) for request in engine.add([*prompt, n], exactly(1))])
    assert num_steps <= 11
    assert results == alone(roomy, [[*prompt, n] for n in range(4)], exactly(1))


@pytest.mark.parametrize("variant", ["llama", "gemma3", "mistral"])
def test_however_callers_interleave_each_gets_what_it_would_alone(checkpoint, variant):
    draw, stem = random.Random(0), random_prompt(70)
    with LLM(checkpoint(variant), draft_tokens=3, threads=1) as llm:
        for _ in range(12):
            sizes = {"max_num_seqs": draw.randint(1, 6), "max_num_batched_tokens": draw.choice([3, 24, 90])}
            engine = Stepper(llm, cache_tokens=draw.choice([112, 160, 999]), **sizes)
            prompts = [stem[: draw.randint(0, 70)] + random_prompt(draw.randint(1, 20), n) for n in range(6)]
            params, requests = (
                [exactly(draw.randint(1, 20), n=draw.randint(1, 4), temperature=1, seed=0) for _ in prompts],
                [],
            )
            for pair in zip(prompts, params, strict=True):
                requests += engine.add(*pair)
                for _ in range(draw.randint(0, 3)):
                    engine.step()
            assert engine.finish(requests)[0] == alone(llm, prompts, params)
            assert engine.core.stats()[:3] == (0, 0, 0)


def test_small_requests_pass_one_that_waits_for_pages_but_not_for_ever(roomy):
    engine = Stepper(roomy, cache_tokens=1024)
    running = engine.add(random_prompt(400), exactly(300))
    engine.step()
    blocked = engine.add(random_prompt(900, 1), exactly(1))
    waits = [engine.finish(engine.add(random_prompt(6, 2), exactly(2)))[1] for _ in range(65)]
    assert waits[:64] == [2] * 64
    assert running[0] in engine.outputs  # the last waited, until that one had made room
    assert engine.finish(blocked)[0] == alone(roomy, [random_prompt(900, 1)], exactly(1))
