"""Gathers all that a step asks of the GPU, and runs it with one transfer, one graph and one wait.

A pass, a call of the sampler and a copy of rows are each a *stage* with a message, as `kernels.cuda.messages`
describes. Nothing starts until a result is needed, or the device is given other work, which must come after it.
"""

import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ...kernels.cuda import messages
from ...kernels.sampling_tasks import INPUT, OUTPUT
from ..sampling import PendingToken, SampledToken
from ..sampling_tasks import Patch
from ..steps import Array, BatchSize, Count, Step, round_up
from . import driver
from .commands import Copy
from .device import Device, Event
from .graph_cache import GraphCache, Stage
from .program import Program

_HEADER = struct.Struct(f"{messages.HEADER_LONGS}q")
_LEAST_BOX_BYTES = 16 << 10
_COPYING_GROUPS = 4096
_ANY_SIZE = BatchSize(1, 1, 1)
_NO_OUTPUT = memoryview(b"")


class _Message(NamedTuple):
    stage: Stage
    data: bytes | bytearray
    fields: Sequence[int]
    output: int  # the offset of its clock in the outbox, which its output follows
    patches: list[tuple[int, int, int]]


class Submission:
    """The stages that start together. `output` is None until they have ended, and empty if they fail or return none."""

    def __init__(self) -> None:
        self.messages: list[_Message] = []
        self.num_bytes, self.has_output = 8, False  # the outbox starts with the clock of the end
        self.pass_clocks: list[int] = []
        self.output: memoryview | None = None


class Ticket(NamedTuple):
    submission: Submission
    start: int  # of a stage's output

    def seconds(self) -> float | None:
        """From the start of this stage's pass to that of the next. 0 if nothing came back to time it by."""
        if not (output := self.submission.output):
            return None if output is None else 0.0
        end = next((clock for clock in self.submission.pass_clocks if clock > self.start), 0)
        began, ended = (int(struct.unpack_from("q", output, clock)[0]) for clock in (self.start - 8, end))
        return (ended - began) * 1e-9


class QueuedToken(PendingToken):
    ticket: Ticket  # of its answer
    answer: Callable[[], SampledToken]

    def result(self) -> SampledToken:
        return self.answer()


class StepQueue:
    def __init__(self, device: Device) -> None:
        self._device, self._lock = device, threading.RLock()
        self.header = device.allocate(messages.HEADER_LONGS, np.int64)
        """Where a stage's kernels find the header of its message."""
        self._inbox_address, self._inbox = device.allocate(1, np.int64), device.allocate(0, np.uint8)
        opening = Program(device, [Step(messages.open_message, (self._inbox_address, self.header), Count(1))])
        self._graphs = GraphCache(device, lambda: opening.launches(_ANY_SIZE))
        chunks = Count.at(self.header[messages.NUM_CHUNKS :], lambda size: _COPYING_GROUPS)
        copying = Program(device, [Step(messages.copy_rows, (self.header,), chunks)])
        self._copy = Stage("copy", lambda: copying.launches(_ANY_SIZE))
        self._open = Submission()
        self._unread: tuple[Submission, NDArray[np.uint8]] | None = None
        # Pinned memory for the transfers, each block with the event after which it may be written again.
        self._blocks: list[tuple[NDArray[np.uint8], Event | None]] = [(np.zeros(0, np.uint8), None)] * 2
        self._outboxes: dict[int, tuple[Array, NDArray[np.uint8]]] = {}  # by size, which a graph's copy has fixed
        self.workspaces = device.allocate(0, np.float32)
        """For the samplers, which take turns in them."""

    def reserve_workspaces(self, num_floats: int) -> None:
        if num_floats > len(self.workspaces):
            self.submit()
            self.workspaces = self._device.allocate(num_floats, np.float32)

    def add(
        self,
        stage: Stage,
        data: bytes | bytearray,
        fields: Sequence[int],
        output_bytes: int = 0,
        patches: Sequence[Patch] = (),
    ) -> Ticket:
        """`fields` follow the two addresses in the header."""
        with self._lock:
            own, fed = self._open, []
            for place, token in cast(Sequence[tuple[int, QueuedToken]], patches):
                if token.ticket.submission is own:
                    fed.append((token.ticket.start, place, token.limit))
                else:  # it has started without this stage
                    data = data if isinstance(data, bytearray) else bytearray(data)
                    struct.pack_into("i", data, place, token.token_id())
            clock, own.num_bytes = own.num_bytes, own.num_bytes + 8 + round_up(output_bytes, 8)
            own.messages.append(_Message(stage, data, fields, clock, fed))
            own.has_output |= output_bytes > 0
            own.pass_clocks += [clock] if stage.starts_pass else []
            self._device.before_next_work = self.submit
            return Ticket(own, clock + 8)

    def copy_rows(self, sources: NDArray[Any], targets: NDArray[Any], width: int) -> None:
        """Of `width` words, between these addresses."""
        self._add_copy(self._copy, sources, targets, width, messages.ABSOLUTE, messages.ABSOLUTE)

    def write_rows(
        self, values: NDArray[Any], targets: NDArray[Any], patches: Sequence[Patch] = (), then: Stage | None = None
    ) -> Ticket:
        """`values` has 32-bit items. The stage `then` has no message of its own."""
        stage, copy, start = self._copy, self._copy.commands, 16 * len(values)
        if then:
            stage = then._replace(commands=lambda: (*copy(), *then.commands()))
        sources = start + 4 * values.shape[1] * np.arange(len(values))
        patches, bases = [(start + place, token) for place, token in patches], (INPUT, messages.ABSOLUTE)
        return self._add_copy(stage, sources, targets, values.shape[1], *bases, values.tobytes(), patches)

    def read_rows(self, sources: NDArray[Any], width: int) -> Callable[[], NDArray[np.float32]]:
        """Returns a function that waits for them."""
        targets = 4 * width * np.arange(len(sources))
        ticket = self._add_copy(self._copy, sources, targets, width, messages.ABSOLUTE, OUTPUT)
        return lambda: np.ndarray((len(sources), width), np.float32, self.wait(ticket))

    def wait(self, ticket: Ticket) -> memoryview:
        """The output, from the ticket's stage on."""
        with self._lock:
            if ticket.submission is self._open:
                self.submit()
            if ticket.submission.output is None:
                self._collect()
            if not ticket.submission.output:
                raise RuntimeError("the step that would have computed this result has failed")
            return ticket.submission.output[ticket.start :]

    def submit(self) -> None:
        """Starts what has been queued, and does not wait for it."""
        with self._lock:
            if not self._open.messages:
                return
            submission, self._open = self._open, Submission()
            try:
                self._launch(submission)
            finally:  # until now, another thread's work has to wait for the lock
                self._device.before_next_work = None

    def _launch(self, submission: Submission) -> None:
        stages, submission.messages, submission.output = submission.messages, [], _NO_OUTPUT
        driver.check_process()
        self._collect()
        size = max(1 << (submission.num_bytes - 1).bit_length(), _LEAST_BOX_BYTES)
        if size not in self._outboxes:
            self._outboxes[size] = self._device.allocate(size, np.uint8), self._device.pinned(size, np.uint8)
        outbox, returned = self._outboxes[size]
        if submission.has_output:
            stages.append(_Message(Stage(size, lambda: [Copy(outbox, returned)]), b"", (), 0, []))
        graphs = self._graphs.graphs_for([each.stage for each in stages])
        self._send(_inbox_of(stages, outbox.address))
        for graph in graphs:
            graph.launch()
        if submission.has_output:
            self._unread, submission.output = (submission, returned), None

    def _add_copy(
        self,
        stage: Stage,
        sources: NDArray[Any],
        targets: NDArray[Any],
        width: int,
        source_base: int,
        target_base: int,
        values: bytes = b"",
        patches: Sequence[Patch] = (),
    ) -> Ticket:
        places = np.empty((len(sources), 2), np.int64)
        places[:, 0], places[:, 1] = sources, targets
        fields = (len(places) * -(-width // messages.CHUNK_WORDS), width, source_base, target_base)
        output_bytes = 4 * width * len(places) if target_base == OUTPUT else 0
        return self.add(stage, places.tobytes() + values, fields, output_bytes, patches)

    def _collect(self) -> None:
        if self._unread:
            (submission, returned), self._unread = self._unread, None
            submission.output = _NO_OUTPUT  # in case the wait raises
            self._device.wait_for_started()
            submission.output = returned[: submission.num_bytes].copy().data
            self._blocks = [(block, None) for block, _ in self._blocks]

    def _send(self, data: bytes) -> None:
        """Two pinned blocks take turns, so that the host can be a step ahead when it needs no result."""
        device, (block, sent) = self._device, self._blocks[0]
        if sent and not sent.has_passed():
            sent.wait()
        if len(data) > len(block):
            block = device.pinned(max(2 * len(data), _LEAST_BOX_BYTES), np.uint8)
        if len(data) > len(self._inbox):
            inbox = device.allocate(len(block), np.uint8)
            device.upload(np.array([inbox.address], np.int64), self._inbox_address)
            self._inbox = inbox
        block.data[: len(data)] = data
        device.send(block[: len(data)], self._inbox)
        self._blocks = [self._blocks[1], (block, device.mark())]


def _inbox_of(stages: list[_Message], outbox_address: int) -> bytes:
    headers, bodies = [struct.pack("2q", 16, outbox_address)], list[bytes | bytearray]()
    start = 16 + len(stages) * _HEADER.size
    for _, data, fields, clock, patches in stages:
        end, unused = start + round_up(len(data), 8), [0] * (messages.PATCHES - 2 - len(fields))
        headers.append(_HEADER.pack(start, clock + 8, *fields, *unused, end, len(patches), clock))
        bodies += (data, bytes(-len(data) % 8))
        bodies += (struct.pack("3q", source, start + place, limit) for source, place, limit in patches)
        start = end + 24 * len(patches)
    return b"".join((*headers, *bodies))
