"""Turns a pass's logits into scores and tokens. All rows that can be stated in advance are sampled in one call."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..backends.interface import PassResult
from ..backends.sampling import SampledToken, SamplingMetadata, known
from .beams import BeamState
from .model_runner import ModelRunner
from .request_state import Schedulable
from .scheduled import Scheduled
from .steering import SteeredSequence


class BeamRow(NamedTuple):
    state: BeamState
    item: Schedulable
    row: int
    likeliest: SampledToken


def commit(runner: ModelRunner, batch: list[Scheduled], result: PassResult) -> list[BeamRow]:
    """Returns the beams' rows, which `commit_beams` takes once the page tables are up to date."""
    if result.is_queued:
        _prefetch(batch, result)
    vocab_size, metadata = runner.model.vocab_size, list[SamplingMetadata]()
    scored, steered, active = [], [], []
    beams: list[tuple[BeamState, Schedulable, int]] = []
    for each in batch:
        state = each.state
        if state.num_unscored and each.logit_rows:
            scored += _add_scoring(each, metadata)
        if isinstance(state, SteeredSequence):
            steered.append((state, each))
        elif isinstance(state, BeamState):
            beams += ((state, each.item, row) for row in each.logit_rows)
        elif each.logit_rows and not state.finish_reason:
            active.append((each, each.next_rows(result, vocab_size)))
    if beams:
        metadata += (state.sequence.sampler.for_scoring(row, None) for state, _, row in beams)
    answers = _sample(runner, result, metadata, active)
    for each, row in scored:
        each.keep_queries(result, row)
        score = next(answers)
        each.state.add_score(next(answers)._replace(token_id=score.token_id) if each.state.request.scoring else score)
    beam_rows = [BeamRow(*beam, next(answers)) for beam in beams] if beams else []
    for state, each in steered:
        state.pause([result.read("logits", row) for row in each.logit_rows], list(map(known, each.draft)))
        each.num_undecided = len(each.draft)
    while active := [
        (each, each.next_rows(result, vocab_size))
        for each, rows in active
        if each.accept(result, vocab_size, rows, list(islice(answers, len(rows))))
    ]:
        answers = _sample(runner, result, [], active)
    result.start()
    return beam_rows


def commit_beams(rows: list[BeamRow], result: PassResult) -> None:
    for state, item, row, likeliest in rows:
        state.add_logits(item, result.read("logits", row), likeliest)


def _sample(
    runner: ModelRunner,
    result: PassResult,
    metadata: list[SamplingMetadata],
    active: list[tuple[Scheduled, list[SamplingMetadata]]],
) -> Iterator[SampledToken]:
    for _, rows in active:
        metadata += rows
    return iter(runner.sample(result, metadata))


def _add_scoring(each: Scheduled, metadata: list[SamplingMetadata]) -> list[tuple[Scheduled, int]]:
    """A request with its own `scoring` is scored twice. It keeps the plain score's token, which is the likeliest."""
    sequence, scoring, num_unscored = each.state.sequence, each.state.request.scoring, each.state.num_unscored
    rows, each.logit_rows = each.logit_rows[:num_unscored], each.logit_rows[num_unscored:]
    for row, token_id in zip(rows, sequence.token_ids[-num_unscored:], strict=False):
        metadata.append(plain := sequence.sampler.for_scoring(row, token_id))
        if scoring:
            metadata.append(plain._replace(settings=scoring.settings))
    return [(each, row) for row in rows]


def _prefetch(batch: list[Scheduled], result: PassResult) -> None:
    """All that the host will read comes back in one transfer."""
    rows = list[int]()
    for each in batch:
        each.prefetch_queries(result)
        processor = each.state.request.logits_processor
        if isinstance(each.state, SteeredSequence | BeamState) or (processor and processor.reads_logits):
            rows += each.logit_rows
    result.prefetch("logits", rows)
