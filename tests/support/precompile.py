"""Compiles every kernel on all cores, so that the tests' workers do not each compile the same ones.

    python -m tests.support.precompile

A GPU's kernels are also loaded, which fills the cache of the driver's own compiler, or that of the emulator.
"""

import functools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from sametoken.backends.cuda.device import find_gpu
from tests.emulator import install
from tests.support.all_kernels import cpu_kernels, gpu_kernels
from tests.support.gpu import has_real_gpu


@functools.cache
def _kernels():
    return {"cuda": gpu_kernels(), "cpu": cpu_kernels()}


@functools.cache
def _gpu():
    if not has_real_gpu():
        install()
    return find_gpu("cuda")


def _compile(device, name):
    kernel, dtype = _kernels()[device][name]
    if device == "cpu":
        kernel.object_code(dtype)
    else:
        _gpu().load(*kernel.ptx(dtype))


def main():
    start, jobs = time.perf_counter(), [(device, name) for device, names in _kernels().items() for name in names]
    num_workers = min(len(os.sched_getaffinity(0)), 16)  # each has a context on the GPU
    with ProcessPoolExecutor(num_workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, *zip(*jobs, strict=True)))
    print(f"{len(jobs)} kernels are ready after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
