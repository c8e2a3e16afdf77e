"""Ways to run requests, and to look inside an engine."""

import copy
import random
from unittest import mock

from sametoken import SamplingParams
from sametoken.sampling.logits_processor import AllowedTokens
from tests.support.checkpoints import EOS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def random_prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(2, 285) for _ in range(length)]


def exactly(num_tokens, **options):
    return SamplingParams(max_tokens=num_tokens, ignore_eos=True, **options)


def vary(llm, **changes):
    """Another `LLM` or `Transcriber` on the same weights, with empty caches and other options or `drafts`."""
    varied = copy.copy(llm)
    varied._engine = llm._engine.variant(**changes)
    return varied


def alone(llm, prompts, params):
    """The reference: one at a time, with no draft and no cache."""
    each = params if isinstance(params, list) else [params] * len(prompts)
    with vary(llm, drafts=(), prefix_cache=False, max_num_seqs=1, threads=1) as reference:
        return [c for prompt, p in zip(prompts, each, strict=True) for c in reference.generate([prompt], p)]


class ScriptedDrafter:
    """Knows what the target will say, and lies about each token with the given chance."""

    is_free = False

    def __init__(self, completions, wrong=0.0, overshoot=0):
        self._texts = [c.prompt_token_ids + c.token_ids for c in completions if c.beam_score is None]
        self._wrong, self._overshoot, self._random = wrong, overshoot, random.Random(0)

    def extend(self, drafts):
        for draft in drafts:
            tokens, source = draft.sequence.token_ids, draft.sequence.encoder_input
            tokens = source.token_ids + tokens[1:] if source else tokens
            known = next(text for text in self._texts if text[: len(tokens)] == tokens)
            for token in known[len(tokens) + len(draft.tokens) :][: 1 + self._overshoot]:
                draft.tokens.append((token + 1) % 285 if self._random.random() < self._wrong else token)
                draft.confidences.append(0.9)

    def extend_seconds(self, num_drafts, context):
        return 0

    def catch_up_seconds(self, sequence):
        return 0

    def release(self, sequence):
        pass

    def clear(self):
        pass


def with_drafter(llm, drafter, **options):
    with mock.patch("sametoken.runtime.loaded_models.LookupDrafter", return_value=drafter):
        return vary(llm, **{"draft_tokens": 5, **options, "drafts": ["lookup"]})


def assert_idle(llm):
    """Nothing is queued and every page and slot is accounted for, the draft models' too."""

    def inspect(core):
        caches = [runner.cache for runner in core.model_runners]
        in_use = [
            pool.num_pages - each.num_available(group) for each in caches for group, pool in enumerate(each.pools)
        ]
        in_use += [each.states.pool.num_pages - each.states.pool.num_available for each in caches if each.states]
        return core.has_work or any(core.stats()[:2]), in_use

    has_work, pages_in_use = llm._engine.client.call(inspect)
    assert not has_work
    assert not any(pages_in_use)


def record_spans(llm, before_pass=lambda spans: None):
    """A list that receives the spans of each of the target's passes."""
    passes = []

    def install(core):
        forward = core.runner._forward

        def recording(spans):
            before_pass(spans)
            passes.append(spans)
            return forward(spans)

        core.runner._forward = recording

    llm._engine.client.call(install)
    return passes


class Script(AllowedTokens):
    def __init__(self, token_ids):
        self._rest = [*token_ids, EOS]
        self.commit(None)

    def commit(self, token_id):
        self._token_ids, self._rest = self._rest[:1], self._rest[1:]
        return False
