"""Which backend runs."""

from ..utils import machine
from ..utils.extras import require_extra
from .cpu.backend import CpuBackend
from .interface import Backend


def create_backend(device: str = "cpu", kv_dtype: str = "float32", threads: int | None = None) -> Backend:
    if device == "cpu":
        return CpuBackend(threads or machine.default_num_threads(), kv_dtype)
    require_extra(f"device={device!r}", "cuda", "torch", "triton")
    from .cuda.backend import CudaBackend

    return CudaBackend(device, kv_dtype)
