"""Which backend runs."""

from .. import machine
from ..backends.cpu.backend import CpuBackend
from ..backends.interface import Backend
from ..extras import require_extra
from .options import Options


def new_backend(options: Options) -> Backend:
    if not options.is_on_gpu:
        return CpuBackend(options.threads or machine.default_num_threads(), options.kv_dtype)
    require_extra(f"device={options.device!r}", "cuda", "torch", "triton")
    from ..backends.cuda.backend import CudaBackend

    return CudaBackend(options.device, options.kv_dtype)
