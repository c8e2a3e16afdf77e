"""Makes a GPU run the schedules that tiny models would never get."""

import contextlib
import functools
from collections import Counter
from dataclasses import replace

from sametoken.backends.cuda import attention
from sametoken.backends.cuda.products import GpuProduct
from tests.emulator import install
from tests.support.gpu import has_real_gpu

NUM_WAYS_TO_SPLIT = len(attention._SPLITS)


@functools.cache
def _large_gpu():
    from tests.emulator.driver_objects import Gpu  # it needs cuda-bindings

    return Gpu(capability=(9, 0), num_multiprocessors=132, max_shared_bytes=227 * 1024)


def large_gpu():
    """Within it, the emulated GPU has an H100's multiprocessors, and so its grids. A real GPU stays as it is."""
    return contextlib.nullcontext() if has_real_gpu() else install().machine(_large_gpu())


def force_schedule(monkeypatch, number):
    """Every product takes that one of its type's schedules, whatever its size."""
    monkeypatch.setattr(GpuProduct, "_choose", lambda _, products, *__: products[number % len(products)])


def use_every_schedule_in_turn(monkeypatch):
    """For each size of batch that it meets, a product takes its type's next schedule.

    Returns a function that says whether every type so far has had all of its schedules.
    """
    turns, multiply_steps = Counter(), GpuProduct.multiply_steps

    def in_turn(*arguments, **options):
        steps = list(multiply_steps(*arguments, **options))
        kernels = tuple(step.kernel for step in steps)

        @functools.cache
        def choice(size):
            turns[kernels] += 1
            return kernels[-turns[kernels] % len(kernels)]  # the first batch is the largest, as is the last tile

        return (replace(step, suits=lambda size, own=step.kernel: choice(size) is own) for step in steps)

    monkeypatch.setattr(GpuProduct, "multiply_steps", in_turn)
    return lambda: bool(turns) and all(count >= len(kernels) for kernels, count in turns.items())


def split_attention(monkeypatch, number):
    """Even the shortest contexts are split among blocks, in that one of the ways that attention has."""
    monkeypatch.setattr(attention, "_MAX_UNSPLIT_KEYS", 0)
    monkeypatch.setattr(attention, "_BLOCKS_PER_MULTIPROCESSOR", 0)
    monkeypatch.setattr(attention, "_SPLITS", attention._SPLITS[number:])
