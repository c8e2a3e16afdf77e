"""Measures what the GPU can do, to set beside what the kernels do."""

import time
from collections.abc import Callable

import numpy as np

from ...kernels.cuda import probes
from ...kernels.language.compiler import Kernel
from ..interface import Limits
from ..steps import BatchSize, Count, Step
from .device import Device
from .program import Program

_BYTES_PER_MULTIPROCESSOR = 8 << 20  # over ten times its share of any GPU's cache
_BLOCKS_PER_MULTIPROCESSOR = 24  # a multiple of the number that run there at once
_MIN_SECONDS = 0.02  # beside which the launch and the wait do not count
_NUM_PASSES = 3


def measure_limits(device: Device) -> Limits:
    flops = _peak(device, probes.multiply_add_in_registers, 2 * probes.NUM_SUMS)
    return Limits(_bandwidth(device), flops, _peak(device, probes.multiply_bytes, 2 * probes.BYTE_PRODUCTS_PER_ROUND))


def _bandwidth(device: Device) -> float:
    num_bytes = min(device.num_multiprocessors * _BYTES_PER_MULTIPROCESSOR, device.free_bytes() // 2)
    num_tasks = max(num_bytes // (4 * probes.WORDS_PER_TASK), 1)
    data, seen = (device.allocate(count, np.int32) for count in (num_tasks * probes.WORDS_PER_TASK, probes.NUM_THREADS))
    step = Step(probes.read_device_memory, (data, seen), Count(num_tasks))
    return data.nbytes * _rounds_per_second(device, lambda num_rounds: [step] * num_rounds)


def _peak(device: Device, kernel: Kernel, operations_per_round: int) -> float:
    """Operations a second, given those of one thread."""
    num_tasks = _BLOCKS_PER_MULTIPROCESSOR * device.num_multiprocessors
    zeros = np.zeros(probes.NUM_SUMS * probes.NUM_THREADS, np.float32)

    def steps(num_rounds: int) -> list[Step]:
        return [Step(kernel, (zeros, num_rounds), Count(num_tasks), scratch_floats=len(zeros))]

    return operations_per_round * probes.NUM_THREADS * num_tasks * _rounds_per_second(device, steps)


def _rounds_per_second(device: Device, steps: Callable[[int], list[Step]]) -> float:
    """The rounds are doubled until the best of a few passes is long enough."""
    num_rounds = 1
    while (seconds := _seconds(device, Program(device, steps(num_rounds)))) < _MIN_SECONDS:
        num_rounds *= 2
    return num_rounds / seconds


def _seconds(device: Device, program: Program) -> float:
    graph, times = device.record(program.launches(BatchSize(0, 0, 0))), []
    for _ in range(_NUM_PASSES):
        start = time.perf_counter()
        graph.launch()
        device.wait()
        times.append(time.perf_counter() - start)
    return min(times)
