"""Runs the sampling kernel on the CPU's threads."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...kernels import sampling
from ...kernels.sampling_tasks import COUNTS, PHASES
from ..sampling import SampledToken, SamplingMetadata
from ..sampling_tasks import SamplingTasks, sampling_steps, settle_close_tails
from ..steps import Count, Strided, row_stride
from .memory import address_of, allocate
from .program import Program
from .thread_pool import ThreadPool

_MIN_PART_COLUMNS = 1024
_TASKS_PER_THREAD = 2
_HEADER = struct.Struct(f"{COUNTS + len(PHASES)}q")
_NO_LATER_PHASES = (0,) * (len(PHASES) - 1)


class Sampler:
    """Samples from one tensor of logits. Its memory lasts from call to call, and grows when it must."""

    def __init__(self, pool: ThreadPool, logits: Strided) -> None:
        self._logits, self._pool = logits, pool
        self._max_parts = min(max(logits.width // _MIN_PART_COLUMNS, 1), sampling.MAX_PARTS)
        self._max_shared_rows = min(pool.num_threads - 1, logits.max_rows) if self._max_parts > 1 else 0
        self._workspaces = allocate(self._max_shared_rows * sampling.workspace_floats(logits.width), np.float32)
        self._workspaces_address = address_of(self._workspaces)
        self._header = np.zeros(_HEADER.size // 8, np.int64)
        self._program = Program(sampling_steps(self._header, logits, 1, sampling.workspace_floats(logits.width)))
        self._grow(0)

    def sample(self, batch: Sequence[SamplingMetadata]) -> list[SampledToken]:
        """Rows are cut into parts only if they are too few to keep the threads busy."""
        tasks = SamplingTasks(batch, self._logits, self._logits.count.value)
        size = len(tasks.input)
        if size + tasks.output_bytes > len(self._memory):
            self._grow(2 * (size + tasks.output_bytes))
        self._memory[:size] = tasks.input
        if 0 < len(batch) <= self._max_shared_rows:
            num_parts = min(_TASKS_PER_THREAD * self._pool.num_threads // len(batch), self._max_parts)
            sharing = (self._workspaces_address, num_parts, *tasks.counts(num_parts))
        else:
            sharing = (0, 1, len(batch), *_NO_LATER_PHASES)
        _HEADER.pack_into(self._header.data, 0, self._address, self._address + size, *sharing)
        self._pool.run(self._program)
        return settle_close_tails(batch, tasks.answers(self._memory[size:]), self._row, self.sample)

    def _row(self, row: int) -> NDArray[np.float32]:
        return self._logits.as_array()[row : row + 1].ravel()

    def _grow(self, num_bytes: int) -> None:
        memory = np.zeros(num_bytes // 8, np.int64).view(np.uint8)
        self._memory, self._address = memory.data, address_of(memory)


def sample_row(logits: NDArray[np.float32], metadata: SamplingMetadata) -> SampledToken:
    """From logits that no pass computed."""
    data = np.zeros(row_stride(len(logits)), np.float32)
    data[: len(logits)] = logits
    return Sampler(ThreadPool(1), Strided(data, len(data), len(logits), Count(1), 1)).sample([metadata])[0]
