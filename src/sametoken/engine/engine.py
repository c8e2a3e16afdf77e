"""A step: schedule, draft, run, commit."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..backends.choice import Choice
from ..backends.interface import PAGE_SIZE, Logits, Span
from ..runtime.costs import Load
from ..runtime.runner import Runner, span_of
from ..sampling.rules import LogitRow
from ..speculation.model import ModelDrafter
from ..speculation.speculator import Speculator
from .request import Request
from .scheduler import Scheduler


@dataclass(eq=False)
class _Work:
    """One request's rows in a step: `count` of its own tokens, then its draft."""

    request: Request
    count: int
    draft: list[int] = field(default_factory=list)
    logit_rows: range = range(0)

    def span(self) -> Span:
        table = self.request.table
        start, stop = table.num_computed, table.num_computed + self.count
        num_logits = max(0, stop - self.request.first_logit_index) + len(self.draft)
        return span_of(table, start, table.sequence.token_ids[start:stop] + self.draft, num_logits)


class Engine:
    """For one thread at a time. `EngineThread` shares it among many."""

    def __init__(self, runner: Runner, speculator: Speculator) -> None:
        self.runner = runner
        self.speculator = speculator
        capacity = runner.capacity
        self.scheduler = Scheduler(runner.pool, capacity.num_sequences, capacity.num_rows, speculator.release)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def runners(self) -> list[Runner]:
        """The target's, then each draft model's."""
        return [self.runner, *(each.runner for each in self.speculator.drafters if isinstance(each, ModelDrafter))]

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.num_tokens_left or request.num_unscored:
                self.scheduler.waiting.append(request)
            else:
                request.finish("length")
                request.listener(request)

    def abort(self, requests: Iterable[Request], reason: str) -> None:
        """End those of the requests that are still under way, and free their pages."""
        live = dict.fromkeys(request for request in requests if not request.finish_reason)
        self.scheduler.remove(live)
        for request in live:
            request.was_aborted = True
            request.finish("error", reason)
            request.listener(request)

    def clear_caches(self) -> None:
        self.runner.pool.forget_prefixes()
        self.speculator.clear()

    def weights_changed(self) -> None:
        """Call it while there is no work."""
        for runner in self.runners:
            runner.prepare()
        self.clear_caches()

    def step(self) -> None:
        batch = [_Work(request, count) for request, count in self.scheduler.schedule().items()]
        for work in batch:
            self.runner.read_source(work.request.table)
        self._draft(batch)
        spans = [work.span() for work in batch]
        logits = self.runner.run(spans)
        num_logits = 0
        for work, span in zip(batch, spans, strict=True):
            work.request.table.num_computed += work.count
            work.logit_rows = range(num_logits, num_logits + span.num_logits)
            num_logits += span.num_logits
        answered = [work for work in batch if work.logit_rows]
        try:
            self._commit_scores(answered, logits)
            self._commit_tokens(answered, logits)
        finally:
            self.scheduler.remove({work.request for work in answered if work.request.finish_reason})
            for work in answered:
                self.runner.pool.trim(work.request.table, len(work.request.sequence))
                work.request.listener(work.request)

    def _draft(self, batch: list[_Work]) -> None:
        """Drafts get the rows and pages that are left over, so they never delay a prompt or preempt anyone."""
        spare_rows = self.runner.capacity.num_rows - sum(work.count for work in batch)
        room = {
            request.sequence: request.num_tokens_left - 1
            for request, count in ((work.request, work.count) for work in batch)
            # Not before the first token, which should not wait for a draft model to read the prompt.
            if request.picks
            and request.num_tokens_left > 1
            and request.table.num_computed + count == len(request.sequence)
        }
        if not room or not self.speculator.drafters:
            return
        load = Load.of([work.span() for work in batch])
        proposals = self.speculator.propose(room, spare_rows, load, has_queue=bool(self.scheduler.waiting))
        for work in batch:
            request, draft = work.request, proposals.get(work.request.sequence, [])
            if not self.runner.pool.reserve(request.table, request.table.num_computed + work.count + len(draft)):
                draft = draft[: len(request.table.pages) * PAGE_SIZE - len(request.sequence)]
            work.draft = draft
            request.drafted += len(draft)

    def _commit_scores(self, batch: list[_Work], logits: Logits) -> None:
        requests, choices = [], []
        for work in batch:
            sequence, num_unscored = work.request.sequence, work.request.num_unscored
            if num_unscored:
                for row, token_id in zip(work.logit_rows, sequence.token_ids[-num_unscored:], strict=False):
                    requests.append(work.request)
                    choices.append(sequence.sampler.scoring(row, token_id))
                work.logit_rows = work.logit_rows[num_unscored:]
        for request, pick in zip(requests, self.runner.choose(logits, choices), strict=True):
            request.add_score(pick)

    def _commit_tokens(self, batch: list[_Work], logits: Logits) -> None:
        """In each round, every request chooses one token exactly as it would with no draft.

        If that is the drafted token, the next row was computed from the right input, and the request goes on to it.
        """
        active = [work for work in batch if work.logit_rows and not work.request.finish_reason]
        depth = 0
        while active:
            choices = [self._choice(work.request, logits, work.logit_rows[depth]) for work in active]
            agreed = []
            for work, pick in zip(active, self.runner.choose(logits, choices), strict=True):
                work.request.add_token(pick)
                if work.draft[depth : depth + 1] == [pick.token_id]:
                    work.request.accepted += 1
                    if not work.request.finish_reason:
                        work.request.table.num_computed += 1
                        agreed.append(work)
            active, depth = agreed, depth + 1

    def _choice(self, request: Request, logits: Logits, row: int) -> Choice:
        choice = request.sequence.sampler.choice(row, request.sequence.token_ids)
        if request.rules:
            read = functools.partial(self.runner.backend.read_logits, logits, row)
            return request.rules.restrict(choice, LogitRow(self.runner.architecture.vocab_size, read))
        return choice
