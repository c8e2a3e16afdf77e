"""Checks the guarantee on a real model: runs requests alone, then in every other way, and compares all bits."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...backends.cache_spec import PAGE_SIZE, pages_for
from ...config import EngineConfig
from ...engine.request import EngineRequest
from ...inputs import Prompt, SamplingParams
from ...outputs import Completion
from ...runtime.text import TextEngine
from ...utils import machine

_CHUNK_TOKENS = 7
_SIGNS = {"cached": "cached_tokens", "preempted": "preemptions", "drafted": "drafted"}  # in `Stats`


class Case(NamedTuple):
    prompt_number: int
    token_ids: list[int]
    params: SamplingParams


@dataclass(frozen=True)
class Outcome:
    name: str
    num_equal: int
    num_compared: int
    evidence: str  # what shows that the variant did what its name says
    first_difference: str | None


def verify(engine: TextEngine, cases: Sequence[Case]) -> Iterator[Outcome]:
    """Every run has an engine of its own, so none finds another's work in a cache."""
    cases = list(cases) * (2 if len(cases) == 1 else 1)  # a batch takes two
    with engine.variant(drafts=(), prefix_cache=False, max_num_seqs=1) as alone:
        requests = [alone.prompt_requests(case.token_ids, case.params) for case in cases]
        references = list(map(alone.complete, requests))
    least_pages = max(_pages_needed(each[0]) for each in requests)
    everything = range(len(cases))

    def run(
        name: str, order: Sequence[int] = everything, *, padded: bool = False, on: TextEngine = engine, **options: Any
    ) -> Outcome:
        prompts = [_pad(cases[i].token_ids, i) if padded else Prompt(cases[i].token_ids) for i in order]
        with on.variant(**{"drafts": (), "prefix_cache": False, "max_num_seqs": len(order), **options}) as variant:
            # One at a time, since a batch would warn of the prompts that are repeated on purpose.
            made = (variant.prompt_requests([each], cases[i].params) for each, i in zip(prompts, order, strict=True))
            results = variant.complete([request for each in made for request in each])
        expected = [(cases[i], reference) for i in order for reference in references[i]]
        differences = [_difference(*pair, result) for pair, result in zip(expected, results, strict=True)]
        found = [difference for difference in differences if difference]
        evidence = _evidence(results)
        if name in _SIGNS and not any(getattr(result.stats, _SIGNS[name]) for result in results):
            evidence = "NOT EXERCISED: it takes longer prompts or outputs"
        return Outcome(name, len(results) - len(found), len(results), evidence, next(iter(found), None))

    yield run(
        "batched", max_num_batched_tokens=max(engine.config.max_num_batched_tokens, EngineConfig.max_num_batched_tokens)
    )
    yield run("padded", padded=True)
    yield run("chunked", max_num_batched_tokens=_CHUNK_TOKENS)
    yield run("cached", [*everything, *everything], prefix_cache=True, max_num_seqs=len(cases))
    crowd, small_cache = _crowding(cases, references, least_pages)
    if engine.inputs.reads_source:  # room for the largest request, which the copies of another then outgrow
        small_cache = least_pages * PAGE_SIZE
    yield run("preempted", crowd, cache_tokens=small_cache)
    if not engine.config.is_on_gpu:
        yield run("one thread", threads=1)
    elif 2 * engine.models.target.num_bytes > machine.available_bytes():
        yield Outcome("on the CPU", 0, 0, "NOT EXERCISED: it takes more of the host's memory", None)
    else:
        with engine.on_cpu() as cpu:
            yield run("on the CPU", on=cpu)
    drafts = engine.models.drafts or ["lookup"]
    yield run("drafted", drafts=drafts, draft_tokens=engine.config.draft_tokens or 4)
    mixed: dict[str, Any] = {"drafts": drafts, "prefix_cache": True, "max_num_batched_tokens": 3 * _CHUNK_TOKENS}
    yield run("all at once", crowd[::-1], padded=True, cache_tokens=small_cache, **mixed)


def _crowding(cases: Sequence[Case], references: list[list[Completion]], least_pages: int) -> tuple[list[int], int]:
    """An order of cases and a cache size that force preemption.

    Copies of the wordiest case come first, and their prompts fill the cache exactly, so the first to grow evicts one.
    """
    wordiest = max(range(len(cases)), key=lambda i: len(references[i][0].token_ids))
    pages_each = pages_for(len(cases[wordiest].token_ids))
    num_copies = max(2, -(-least_pages // pages_each))
    return [wordiest] * num_copies + list(range(len(cases))), num_copies * pages_each * PAGE_SIZE


def _pages_needed(request: EngineRequest) -> int:
    """For it to be admitted. Beams share the prompt's full pages."""
    length, shared = len(request.token_ids) + request.max_new_tokens, len(request.token_ids) // PAGE_SIZE
    encoder_pages = pages_for(request.encoder_input.length) if request.encoder_input else 0
    return encoder_pages + shared + request.params.num_beams * (pages_for(length) - shared)


def _pad(token_ids: list[int], number: int) -> Prompt:
    """On the left, in the middle or on the right, by turns."""
    at, count = (0, len(token_ids) // 2, len(token_ids))[number % 3], 1 + number
    mask = [1] * at + [0] * count + [1] * (len(token_ids) - at)
    return Prompt(token_ids[:at] + [0] * count + token_ids[at:], attention_mask=mask)


def _evidence(results: list[Completion]) -> str:
    def total(name: str) -> int:
        return sum(getattr(result.stats, name) for result in results)

    notes = (
        (total("cached_tokens"), f"{total('cached_tokens')} tokens reused"),
        (total("preemptions"), f"{total('preemptions')} preemptions"),
        (total("drafted"), f"{total('accepted')} of {total('drafted')} drafts accepted"),
    )
    return ", ".join(note for count, note in notes if count)


def _difference(case: Case, expected: Completion, actual: Completion) -> str | None:
    where = f"prompt {case.prompt_number} at temperature {case.params.temperature:g}"
    if expected.error or actual.error:
        return f"{where}: {expected.error or actual.error}"
    steps = (zip(each.token_ids, each.logprobs, strict=True) for each in (expected, actual))
    for index, (alone, here) in enumerate(itertools.zip_longest(*steps)):
        if alone != here:
            return f"{where}, token {index}: (id, log-probability) is {alone} alone and {here} here"
    return None if expected == actual else f"{where}: the text or the top log-probabilities differ"
