"""Makes a GPU run the schedules that tiny models would never get."""

import contextlib
import functools

from sametoken.backends.cuda import attention
from sametoken.backends.cuda.products import GpuProduct
from tests.emulator import install
from tests.support.gpu import has_real_gpu

NUM_SCHEDULES = 4  # the most that an operation has


@functools.cache
def _large_gpu():
    from tests.emulator.driver_objects import Gpu  # it needs cuda-bindings

    return Gpu(capability=(9, 0), num_multiprocessors=132, max_shared_bytes=227 * 1024)


def large_gpu():
    """Within it, the emulated GPU has an H100's multiprocessors, and so its grids. A real GPU stays as it is."""
    return contextlib.nullcontext() if has_real_gpu() else install().machine(_large_gpu())


def force_schedule(monkeypatch, number):
    """Every product takes that one of its type's schedules, whatever its size.

    From the second on, attention also splits the shortest contexts among blocks, into ever more parts.
    """
    monkeypatch.setattr(GpuProduct, "_choose", lambda _, products, *__: products[number % len(products)])
    if number:
        monkeypatch.setattr(attention, "_MAX_UNSPLIT_KEYS", 0)
        monkeypatch.setattr(attention, "_BLOCKS_PER_MULTIPROCESSOR", 0)
        monkeypatch.setattr(attention, "_SPLITS", attention._SPLITS[number - 1 :])
