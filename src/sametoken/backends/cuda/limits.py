"""Measures what the GPU can do, to set beside what the kernels do."""

import numpy as np

from ...kernels.cuda import probes
from ...kernels.language.compiler import Kernel
from ..interface import Limits
from ..steps import BatchSize, Count, Step
from .device import Device
from .program import Program

_BYTES_PER_MULTIPROCESSOR = 8 << 20  # over ten times its share of any GPU's cache
_BLOCKS_PER_MULTIPROCESSOR = 8
_MIN_SECONDS = 0.02  # beside which the launch does not count
_NUM_PASSES = 5


def measure_limits(device: Device) -> Limits:
    return Limits(_bandwidth(device), _peak(device, probes.multiply_add_in_registers, 2 * probes.FMAS_PER_ROUND))


def _bandwidth(device: Device) -> float:
    num_bytes = min(device.num_multiprocessors * _BYTES_PER_MULTIPROCESSOR, device.free_bytes() // 2)
    num_tasks = max(num_bytes // (4 * probes.WORDS_PER_TASK), 1)
    data, seen = (device.allocate(count, np.int32) for count in (num_tasks * probes.WORDS_PER_TASK, probes.NUM_THREADS))
    return data.nbytes / _seconds(device, Step(probes.read_device_memory, (data, seen), Count(num_tasks)), _NUM_PASSES)


def _peak(device: Device, kernel: Kernel, operations_per_round: int) -> float:
    """Operations a second, given those of one thread. The rounds are doubled until a pass is long enough."""
    num_tasks, num_floats = _BLOCKS_PER_MULTIPROCESSOR * device.num_multiprocessors, probes.SUMS_PER_BLOCK
    zeros, num_rounds = np.zeros(num_floats, np.float32), 8

    def seconds(num_passes: int) -> float:
        step = Step(kernel, (zeros, num_rounds), Count(num_tasks), scratch_floats=num_floats)
        return _seconds(device, step, num_passes)

    while seconds(2) < _MIN_SECONDS:
        num_rounds *= 2
    return operations_per_round * num_rounds * probes.NUM_THREADS * num_tasks / seconds(_NUM_PASSES)


def _seconds(device: Device, step: Step, num_passes: int) -> float:
    """Of the best pass, by the GPU's clock."""
    program, times = Program(device, [step]), []
    graph = device.record(program.launches(BatchSize(0, 0, 0)))
    for _ in range(num_passes):
        start = device.mark()
        graph.launch()
        (end := device.mark()).wait()
        times.append(end.seconds_since(start))
    return min(each for each in times if each is not None)
