"""The one generation loop. A step schedules, drafts, runs and commits."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

from ..backends.cache_spec import PAGE_SIZE
from .beams import BeamState
from .commit import commit, commit_beams
from .cost_model import Workload
from .model_runner import ModelRunner
from .request import Beams, EngineRequest
from .request_output import ENGINE_FAILED, RequestOutput
from .request_state import RequestState
from .scheduled import Scheduled
from .scheduler import Scheduler
from .sequence import TokenSequence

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
        batch = [Scheduled(item.owner, item, count) for item, count in self._scheduler.schedule().items()]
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
        beam_rows = commit(self.runner, batch, result)
        for each, table in zip(batch, tables, strict=True):
            self._cache.trim(table, len(table.sequence) + each.num_undecided)
            if self.runner.disk:
                self.runner.disk.save(table)
            self._cache.slide_windows(table)
        commit_beams(beam_rows, result)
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
        self.clear_caches()
        for runner in self.model_runners:
            runner.compile()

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

    def _draft(self, batch: list[Scheduled]) -> None:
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
