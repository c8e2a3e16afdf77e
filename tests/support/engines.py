"""Ways to run requests, and to look inside an engine."""

import random

from sametoken import SamplingParams
from sametoken.speculation.drafter import Drafters
from sametoken.speculation.model import ModelDrafter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def random_prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(2, 285) for _ in range(length)]


def exactly(num_tokens, **options):
    return SamplingParams(max_tokens=num_tokens, ignore_eos=True, **options)


def alone(llm, prompts, params):
    """The reference: one at a time, with no draft and no cache."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    with llm._variant(drafts=(), prefix_cache=False, max_num_seqs=1, threads=1) as reference:
        return [c for prompt, p in zip(prompts, each, strict=True) for c in reference.generate([prompt], p)]


class ScriptedDrafter:
    """Knows what the target will say, and lies about each token with the given chance."""

    def __init__(self, completions, wrong=0.0, overshoot=0):
        self._texts = [c.prompt_token_ids + c.token_ids for c in completions]
        self._wrong, self._overshoot, self._random = wrong, overshoot, random.Random(0)

    def propose(self, limits):
        proposals = {}
        for sequence, limit in limits.items():
            known = next(text for text in self._texts if text[: len(sequence)] == sequence.token_ids)
            right = known[len(sequence) :][: limit + self._overshoot]
            proposals[sequence] = [
                (token + 1) % 285 if self._random.random() < self._wrong else token for token in right
            ]
        return proposals

    def release(self, sequence):
        pass

    def clear(self):
        pass


def with_drafter(llm, drafter, **options):
    variant = llm._variant(**{"draft_tokens": 5, **options, "drafts": ["lookup"]})

    def install(engine):
        engine.drafters = Drafters([drafter], engine.runner.architecture.vocab_size)

    variant._engine.call(install)
    return variant


def assert_idle(llm):
    """Nothing is queued and every page is accounted for, the draft models' too."""

    def inspect(engine):
        runners = [engine.runner, *(d.runner for d in engine.drafters.members if isinstance(d, ModelDrafter))]
        return engine.has_work, [runner.pool.num_pages - runner.pool.num_available for runner in runners]

    has_work, pages_in_use = llm._engine.call(inspect)
    assert not has_work
    assert not any(pages_in_use)


def record_spans(llm, before_pass=lambda spans: None):
    """A list that receives the spans of each of the target's passes."""
    passes = []

    def install(engine):
        forward = engine.runner._forward

        def recording(spans):
            before_pass(spans)
            passes.append(spans)
            return forward(spans)

        engine.runner._forward = recording

    llm._engine.call(install)
    return passes
