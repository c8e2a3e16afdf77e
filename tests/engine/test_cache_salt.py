"""Requests with different salts learn nothing of each other, and get the same outputs."""

from dataclasses import replace

import pytest

from sametoken import LLM
from sametoken.engine.sequence import TokenSequence
from sametoken.spec_decode import lookup
from sametoken.spec_decode.drafter import Draft
from tests.support.engines import alone, assert_idle, exactly, random_prompt

PROMPT, SALTS = random_prompt(70), (b"ann", b"bob", b"")


def salted(llm, salt, prompt, params):
    return [replace(each, cache_salt=salt) for each in llm._engine.prompt_requests([prompt], params)]


def complete(llm, salt, prompt, params):
    return llm._engine.complete(salted(llm, salt, prompt, params))


def count_work(llm):
    """For the target and each draft model: the rows that it has computed, and the texts that it has encoded."""
    counts = []

    def counting(function):
        index = len(counts)
        counts.append(0)

        def counted(items):
            counts[index] += sum(len(getattr(item, "token_ids", [0])) for item in items)
            return function(items)

        return counted

    def install(core):
        for runner in core.model_runners:
            runner._forward = counting(runner._forward)
            if runner.encoder:
                runner.encoder.run = counting(runner.encoder.run)

    llm._engine.client.call(install)
    return counts


@pytest.mark.parametrize(
    ("variant", "draft", "options"),
    [
        ("llama", None, {}),
        ("llama", None, {"num_beams": 2, "temperature": 0}),
        ("mistral", None, {}),
        ("qwen3.5", None, {}),
        ("qwen3.5", "mtp", {}),
        ("llama", "self", {}),
        ("llama", "lookup", {}),
        ("t5", None, {}),
        ("t5", "self", {}),
    ],
)
def test_each_salt_starts_cold_and_then_has_caches_of_its_own(checkpoint, variant, draft, options):
    params = exactly(20, **{"temperature": 1, "seed": 3, **options})
    folder = checkpoint(variant, mtp=True) if draft == "mtp" else checkpoint(variant)
    with LLM(folder, draft=draft, draft_tokens=3, threads=1) as llm:
        expected, counts, seen = alone(llm, [PROMPT], params), count_work(llm), []
        for salt in SALTS * 2:
            counts[:] = [0] * len(counts)
            (completion,) = complete(llm, salt, PROMPT, params)
            assert [completion] == expected
            seen.append((completion.stats.cached_tokens, completion.stats.accepted, *counts))
        assert_idle(llm)
    cold, warm = seen[0], seen[-1]
    assert seen == [cold] * 3 + [warm] * 3
    assert sum(warm[2:]) < sum(cold[2:])


def test_a_partly_filled_page_goes_only_to_the_same_salt(llm):
    complete(llm, b"ann", [5, 6], exactly(1))
    assert [complete(llm, salt, [5, 6, 7], exactly(1))[0].stats.cached_tokens for salt in SALTS[::-1]] == [0, 0, 2]


@pytest.mark.parametrize(("variant", "index", "share"), [("llama", 0, 70), ("t5", 1, 1)])
def test_requests_that_run_together_share_nothing_across_salts(checkpoint, variant, index, share):
    with LLM(checkpoint(variant), draft=None, threads=1) as llm:
        counts = count_work(llm)
        llm._engine.complete([each for salt in SALTS for each in salted(llm, salt, PROMPT, exactly(1))])
    assert counts[index] == 3 * share


def test_any_number_of_salts_fits_in_one_store_of_outputs(monkeypatch):
    monkeypatch.setattr(lookup, "_STORE_TOKENS", 100)
    drafter, salts = lookup.LookupDrafter(keeps_outputs=True), [b"%d" % number for number in range(1000)]
    for salt in salts:
        sequence = TokenSequence([1], None, None, cache_salt=salt)
        sequence.token_ids += [int(salt)] * 10
        drafter.release(sequence)
    drafts = [Draft(TokenSequence([1], None, None, cache_salt=salt), 1) for salt in salts]
    drafter.extend(drafts)
    assert [draft.tokens for draft in drafts] == [[]] * 980 + [[number] for number in range(980, 1000)]
