"""Which backend runs."""

from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from ..kernels.cpu import dispatch
from ..kernels.language.cpu.compile_queue import QUEUE
from .cpu.backend import CpuBackend
from .cpu.tuning import plans, tuner
from .interface import Backend
from .sampling import SampledToken, SamplingMetadata


def create_backend(device: str = "cpu", kv_dtype: str = "float32", threads: int | None = None) -> Backend:
    if device == "cpu":
        return CpuBackend(threads, kv_dtype)
    from .cuda.backend import CudaBackend

    return CudaBackend(device, kv_dtype, threads)


def create_reference(kv_dtype: str, threads: int | None) -> Backend:
    """A CPU backend that runs too briefly to gain from tuning."""
    return CpuBackend(threads, kv_dtype, tunes=False)


def has_gpu() -> bool:
    """Whether "cuda" would be found. If so, a process that is forked later cannot use it."""
    from .cuda import device

    return device.has_gpu()


def guessing_kernels() -> AbstractContextManager[None]:
    """Within it, this thread's CPU backends run nothing. They only start to compile the kernels that they would run."""
    return QUEUE.guessing()


def is_code_cache_cold() -> bool:
    dispatch.lead.address()  # every program needs it
    return QUEUE.has_compiled


def forget_tuning() -> None:
    """Each type of weights is measured again when a model next needs it."""
    plans.forget_all()


def describe_tuning() -> str:
    return tuner.describe()


def sample_on_host(logits: NDArray[np.float32], metadata: SamplingMetadata) -> SampledToken:
    """As the CPU backend would, from one row of logits that something else computed."""
    from .cpu.sampler import sample_row

    return sample_row(logits, metadata)
