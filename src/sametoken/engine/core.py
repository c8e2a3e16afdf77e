"""The one generation loop. A step schedules, drafts, runs and commits."""

import functools
import logging
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import PassResult, Span
from ..backends.sampling import SamplingMetadata
from ..sampling.logits_processor import LogitsRow
from .alignment import read_queries
from .beams import BeamState
from .cost_model import Workload
from .model_runner import ModelRunner, span_of
from .request import Beams, EngineRequest
from .request_output import ENGINE_FAILED, RequestOutput
from .request_state import RequestState, Schedulable
from .scheduler import Scheduler
from .sequence import TokenSequence
from .steering import SteeredSequence

_log = logging.getLogger("sametoken")


class Proposer(Protocol):
    """Where draft tokens come from. Whatever it proposes can change the speed and nothing else."""

    has_drafters: bool
    model_runners: list[ModelRunner]

    def propose(
        self, room: Mapping[TokenSequence, int], max_rows: int, workload: Workload, *, has_queue: bool
    ) -> dict[TokenSequence, list[int]]:
        """Drafts for sequences that have `room` for so many more tokens, in a step that has `workload` without them."""

    def release(self, sequence: TokenSequence) -> None:
        """The sequence has ended or was preempted."""

    def clear(self) -> None:
        """Forget the contents of released sequences."""


class EngineStats(NamedTuple):
    num_running: int
    num_waiting: int
    cache_used_tokens: int  # of the largest cache group
    cache_capacity_tokens: int


@dataclass(eq=False)
class _Scheduled:
    """One sequence's rows in a step: `count` of its own tokens, then its draft."""

    state: RequestState
    item: Schedulable
    count: int
    draft: list[int] = field(default_factory=list)
    logit_rows: range = range(0)
    end_row: int = 0  # after its last, among the rows of all the step's tokens
    num_undecided: int = 0  # draft tokens that keep their pages, because the caller has yet to accept or reject them

    def keep_queries(self, result: PassResult, logit_row: int) -> None:
        if (source := self.state.request.encoder_input) and source.alignment_heads:
            row = self.end_row - (self.logit_rows.stop - logit_row)
            self.state.queries.append(read_queries(result, row, source.alignment_heads))

    def span(self) -> Span:
        table = self.item.table
        start, stop = table.num_computed, table.num_computed + self.count
        num_logits = max(0, stop - self.item.first_logit_index) + len(self.draft)
        return span_of(table, start, table.sequence.token_ids[start:stop] + self.draft, num_logits)


class EngineCore:
    """For one thread at a time. An `EngineClient` drives it, and hands its outputs to those who wait for them."""

    def __init__(self, runner: ModelRunner, proposer: Proposer) -> None:
        self.runner, self.proposer = runner, proposer
        self._cache = runner.cache
        self._scheduler = Scheduler(runner.cache, runner.capacity, proposer.release, runner.disk)
        self._states: dict[EngineRequest, RequestState] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._states)

    @property
    def model_runners(self) -> list[ModelRunner]:
        """The target's, then each draft model's."""
        return [self.runner, *self.proposer.model_runners]

    def requests(self) -> set[EngineRequest]:
        """The requests that run or wait."""
        searches = (state for state in self._states.values() if isinstance(state, BeamState))
        return {*self._states, *(request for state in searches for request in state.requests)}

    def add_requests(
        self, requests: Iterable[EngineRequest], caller: Hashable = None, *, stream: bool = False
    ) -> list[RequestOutput]:
        """Callers share the engine evenly. With `stream`, each step reports the requests' new tokens.

        Returns the outputs of those with nothing to compute.
        """
        outputs, searches = list[RequestOutput](), dict[Beams | None, BeamState]()
        for request in requests:
            if request.beams in searches:
                searches[request.beams].requests.append(request)
                continue
            try:
                state: RequestState
                if request.beams:
                    state = searches[request.beams] = BeamState(request, self._cache, caller)
                else:
                    state = RequestState(request, self._cache, caller, is_streamed=stream)
            except Exception as error:  # such as a lack of memory, which must not end the engine's thread
                _log.exception("sametoken: a request could not start.")
                outputs.append(RequestOutput.failure(request, f"{ENGINE_FAILED}: {error!r}"))
                continue
            if state.num_tokens_left or state.num_unscored:
                self.add_state(state)
            else:
                state.finish("length")
                outputs += state.take_outputs()
        return outputs

    def add_state(self, state: RequestState) -> None:
        """Start a request. A caller who steers one makes its state, and steps only while one is not paused."""
        self._states[state.request] = state
        self._scheduler.add(state)

    def step(self) -> list[RequestOutput]:
        batch = [_Scheduled(item.owner, item, count) for item, count in self._scheduler.schedule().items()]
        if not batch:
            return []
        tables = [each.item.table for each in batch]
        self.runner.run_encoder(tables)
        self._draft(batch)
        spans = [self._cache.with_state(each.item.table, each.span(), each.count) for each in batch]
        result = self.runner.run(spans)
        if self.runner.hidden_states:
            self.runner.hidden_states.record(zip(tables, spans, strict=True), result)
        num_logits = num_rows = 0
        for each, span in zip(batch, spans, strict=True):
            each.item.table.num_computed += each.count
            each.logit_rows = range(num_logits, num_logits + span.num_logits)
            num_logits += span.num_logits
            each.end_row = num_rows = num_rows + len(span.token_ids)
        self._commit_scores(batch, result)
        self._pause_steered(batch, result)
        self._commit_tokens(batch, result)
        for each, table in zip(batch, tables, strict=True):
            self._cache.trim(table, len(table.sequence) + each.num_undecided)
            if self.runner.disk:
                self.runner.disk.save(table)
            self._cache.slide_windows(table)
        self._commit_beams(batch, result)
        return self._report(list(dict.fromkeys(each.state for each in batch if each.state.has_output)))

    def abort(self, requests: Iterable[EngineRequest], reason: str) -> list[RequestOutput]:
        """End those of the requests that are still under way, and free their pages."""
        states = [self._states[request] for request in dict.fromkeys(requests) if request in self._states]
        for state in states:
            state.fail(reason, "aborted")
        return self._report(states)

    def recover(self, reason: str) -> list[RequestOutput]:
        """After a step has raised: end the requests that were in it, and trust nothing that it cached."""
        states = list(self._scheduler.running)
        if starting := self._scheduler.starting:  # or every later step would fail on it too
            starting.release(self._cache)
            states.append(starting)
            self._scheduler.starting = None
        outputs = self.abort([state.request for state in states], reason)
        self.clear_caches()
        return outputs

    def clear_caches(self) -> None:
        self._cache.forget_prefixes()
        self.proposer.clear()

    def weights_changed(self) -> None:
        """Call it while there is no work."""
        for runner in self.model_runners:
            runner.compile()
        self.clear_caches()

    def close(self) -> None:
        for runner in self.model_runners:
            if runner.disk:
                runner.disk.close()
        self.runner.backend.close()

    def stats(self) -> EngineStats:
        capacity, used = max(
            (pool.num_pages, pool.num_pages - self._cache.num_available(group))
            for group, pool in enumerate(self._cache.pools)
        )
        num_running = len(self._scheduler.running)
        return EngineStats(num_running, len(self._states) - num_running, used * PAGE_SIZE, capacity * PAGE_SIZE)

    def _report(self, states: list[RequestState]) -> list[RequestOutput]:
        if finished := {state for state in states if state.finish_reason}:
            self._scheduler.remove(finished)
            for state in finished:
                del self._states[state.request]
        return [output for state in states for output in state.take_outputs()]

    def _draft(self, batch: list[_Scheduled]) -> None:
        """Drafts get the rows and pages that are left over, so they never delay a prompt or preempt anyone."""
        if not self.proposer.has_drafters:
            return
        room = {
            state.sequence: min(state.num_tokens_left - 1, self._cache.max_draft_tokens)
            for state, count in ((each.state, each.count) for each in batch)
            # Not before the first token, which should not wait for a draft model to read the prompt.
            if state.tokens and state.num_tokens_left > 1 and state.table.num_computed + count == len(state.sequence)
        }
        if not room:
            return
        if hidden_states := self.runner.hidden_states:
            for table in (each.state.table for each in batch if each.state.sequence in room):
                hidden_states.follow(table)
        spare_rows = self.runner.capacity.num_rows - sum(each.count for each in batch)
        workload = Workload.of([each.span() for each in batch])
        drafts = self.proposer.propose(
            room, spare_rows, workload, has_queue=len(self._states) > len(self._scheduler.running)
        )
        for each in batch:
            state, length = each.state, len(each.state.sequence)
            if draft := drafts.get(state.sequence):
                each.draft = draft[: self._cache.extend(state.table, length + len(draft)) - length]
                state.drafted += len(each.draft)

    def _commit_scores(self, batch: list[_Scheduled], result: PassResult) -> None:
        states, metadata = [], []
        for each in batch:
            sequence, num_unscored = each.state.sequence, each.state.num_unscored
            if num_unscored and each.logit_rows:
                for row, token_id in zip(each.logit_rows, sequence.token_ids[-num_unscored:], strict=False):
                    each.keep_queries(result, row)
                    states.append(each.state)
                    metadata.append(sequence.sampler.for_scoring(row, token_id))
                each.logit_rows = each.logit_rows[num_unscored:]
        scores = list(self.runner.sample(result, metadata))
        # A request with its own `scoring` is scored again. It keeps the plain score's token, which is the likeliest.
        asked = {index: state.request.scoring for index, state in enumerate(states) if state.request.scoring}
        again = [metadata[index]._replace(settings=scoring.settings) for index, scoring in asked.items()]
        for index, sampled, score in zip(asked, again, self.runner.sample(result, again) if again else (), strict=True):
            if asked[index].has_ranks:
                logits = result.read("logits", sampled.row)
                score = score._replace(rank=1 + int((logits > logits[sampled.scored_token]).sum()))
            scores[index] = score._replace(token_id=scores[index].token_id)
        for state, score in zip(states, scores, strict=True):
            state.add_score(score)

    def _pause_steered(self, batch: list[_Scheduled], result: PassResult) -> None:
        for each in batch:
            if isinstance(each.state, SteeredSequence):
                each.state.pause([result.read("logits", row) for row in each.logit_rows], each.draft)
                each.logit_rows, each.num_undecided = range(0), len(each.draft)

    def _commit_tokens(self, batch: list[_Scheduled], result: PassResult) -> None:
        """In each round, every request samples one token exactly as it would with no draft.

        If that is the draft token, the next row was computed from the right input, and the request goes on to it.
        """
        active = [each for each in batch if each.logit_rows and each.state.width == 1 and not each.state.finish_reason]
        depth = 0
        while active:
            metadata = [self._sampling_metadata(each.state, result, each.logit_rows[depth]) for each in active]
            agreed = []
            for each, token in zip(active, self.runner.sample(result, metadata), strict=True):
                each.keep_queries(result, each.logit_rows[depth])
                each.state.add_token(token)
                if each.draft[depth : depth + 1] == [token.token_id]:
                    each.state.accepted += 1
                    if not each.state.finish_reason:
                        each.state.table.num_computed += 1
                        agreed.append(each)
            active, depth = agreed, depth + 1

    def _commit_beams(self, batch: list[_Scheduled], result: PassResult) -> None:
        rows = [
            (each.state, each.item, row)
            for each in batch
            if isinstance(each.state, BeamState)
            for row in each.logit_rows
        ]
        metadata = [state.sequence.sampler.for_scoring(row, None) for state, _, row in rows]
        for (state, item, row), likeliest in zip(rows, self.runner.sample(result, metadata), strict=True):
            state.add_logits(item, result.read("logits", row), likeliest)

    def _sampling_metadata(self, state: RequestState, result: PassResult, row: int) -> SamplingMetadata:
        metadata = state.sequence.sampler.for_next_token(row, state.sequence.token_ids)
        if processor := state.request.logits_processor:
            logits = LogitsRow(self.runner.model.vocab_size, functools.partial(result.read, "logits", row))
            return processor.process(metadata, logits)
        return metadata
