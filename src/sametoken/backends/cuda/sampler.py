"""Queues the sampling kernel on a GPU."""

import functools
from collections.abc import Callable, Sequence

from ...kernels import sampling
from ...kernels.sampling_tasks import ANSWER
from ..sampling import PendingToken, SampledToken, SamplingMetadata
from ..sampling_tasks import SamplingTasks, sampling_steps
from ..steps import BatchSize, Strided
from .device import Device
from .graph_cache import Stage, serial_numbers
from .program import Program
from .step_queue import QueuedToken, StepQueue, Ticket

_MIN_PART_COLUMNS = 512
_MAX_ROWS = 64  # in one stage. Each needs a workspace of four rows, and so many already fill a GPU


class Sampler:
    """Samples from one tensor of logits, with each row cut into parts."""

    def __init__(self, device: Device, queue: StepQueue, logits: Strided) -> None:
        self._queue, self._logits, self._number = queue, logits, next(serial_numbers)
        self._num_parts = min(max(logits.width // _MIN_PART_COLUMNS, 1), sampling.MAX_PARTS)
        self._max_rows = min(_MAX_ROWS, -(-logits.max_rows // 4))  # so that they take about as much as the logits
        self._program = Program(device, sampling_steps(queue.header, logits, self._num_parts))
        queue.reserve_workspaces(self._max_rows * sampling.workspace_floats(logits.width))

    def queue(self, batch: Sequence[SamplingMetadata], num_rows: int, limit: int) -> list[PendingToken]:
        tokens = list[PendingToken]()
        for first in range(0, len(batch), self._max_rows):
            rows = batch[first : first + self._max_rows]
            tasks, size = SamplingTasks(rows, self._logits, num_rows), 1 << (len(rows) - 1).bit_length()
            stage = Stage((self._number, size), functools.partial(self._program.launches, BatchSize(size, size, size)))
            fields = (self._queue.workspaces.address, self._num_parts, *tasks.counts(self._num_parts))
            ticket = self._queue.add(stage, tasks.input, fields, tasks.output_bytes, tasks.patches)
            answer = self._reader(tasks, ticket)
            for index in range(len(rows)):
                tokens.append(token := QueuedToken())
                token.ticket = Ticket(ticket.submission, ticket.start + index * ANSWER.itemsize)
                token.limit, token.answer = limit, functools.partial(answer, index)
        return tokens

    def _reader(self, tasks: SamplingTasks, ticket: Ticket) -> Callable[[int], SampledToken]:
        answers = list[SampledToken]()

        def answer(index: int) -> SampledToken:
            if not answers:
                answers.extend(tasks.answers(self._queue.wait(ticket)))
            return answers[index]

        return answer
