"""Calls to NVIDIA's driver: how it is started, which context they run in, and what its errors mean."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import DeviceLostError, MissingExtraError, ResourceError

try:
    from cuda.bindings import driver as cu
except ImportError:  # `start` reports it
    cu = None

__all__ = ["Context", "OutOfMemoryError", "call", "check_process", "cu", "error_for", "start"]

# Versions of CUDA, as the driver gives them. The bindings look up each function by the version that last changed it.
# Of those that we call, the newest is cuGraphAddKernelNode, or cuEventElapsedTime in cuda-bindings 13.
_MIN_DRIVER = 12000
_MIN_DRIVER_FOR_BINDINGS_13 = 12080

_INSTALL = "Install NVIDIA's driver, version 580 or later"
_FORKED = (
    "CUDA cannot be used in a process that was forked after its parent had used it. Start the process with"
    " multiprocessing's 'spawn' method, or fork before anything uses the GPU"
)
_EXPLANATIONS = {
    "NOT_INITIALIZED": _FORKED,
    "STUB_LIBRARY": "the libcuda that was found is the toolkit's stub. Take its `stubs` folder off LD_LIBRARY_PATH",
    "SYSTEM_DRIVER_MISMATCH": "NVIDIA's kernel module and libcuda differ in version. Reboot, or reinstall the driver",
    "COMPAT_NOT_SUPPORTED_ON_DEVICE": "this GPU cannot use the cuda-compat package. Take it off the library path",
    "SYSTEM_NOT_READY": "the GPUs are not ready. Check that NVIDIA's fabric manager is running",
    "DEVICE_UNAVAILABLE": "the GPU is reserved by another process. Choose another, or change its compute mode",
    "UNSUPPORTED_PTX_VERSION": f"the driver is too old for sametoken's kernels. {_INSTALL}",
    "JIT_COMPILER_NOT_FOUND": "the driver's compiler, libnvidia-ptxjitcompiler, is missing. Reinstall the driver",
    "JIT_COMPILATION_DISABLED": "the driver may not compile kernels. Unset CUDA_DISABLE_PTX_JIT and CUDA_DISABLE_JIT",
    "INVALID_PTX": "the driver could not compile a kernel. Please report this as a bug in sametoken",
}
_STICKY_ERRORS = {  # every later call in the context fails too
    **dict.fromkeys(
        (
            *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION", "INVALID_PC"),
            *("HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
        ),
        "a kernel failed on the GPU, and CUDA cannot recover from that. Restart the process",
    ),
    **dict.fromkeys(
        ("UNKNOWN", "ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "CONTAINED", "CONTEXT_IS_DESTROYED", "DEINITIALIZED"),
        "the GPU was lost or reset. Check it with nvidia-smi, and restart the process",
    ),
}

_start_lock = threading.Lock()  # cuda-bindings 12.8 lets a second thread in while the first still loads the driver
_has_started = _is_forked = False


class OutOfMemoryError(ResourceError):
    """The driver found no room on the GPU, or no memory to lock on the host."""


def start() -> int:
    """Loads the driver if need be, and returns the number of GPUs."""
    global _has_started
    if cu is None:
        raise MissingExtraError("a GPU needs cuda-bindings: install sametoken with its `cuda` extra")
    check_process()
    with _start_lock:
        try:
            version = call(cu.cuDriverGetVersion)
        except (RuntimeError, OSError) as error:
            raise ResourceError(
                f"no NVIDIA driver for CUDA 12 or later was found. {_INSTALL}, start a container with"
                " `--gpus all`, or use device='cpu'"
            ) from error
        _check_version(version)
        (status,) = cu.cuInit(0)
        if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
            return 0
        if status:
            raise error_for(status, "cuInit")
        _has_started = True
    return int(call(cu.cuDeviceGetCount))


def _check_version(version: int) -> None:
    found = f"the NVIDIA driver supports only CUDA {version // 1000}.{version % 1000 // 10}"
    if version < _MIN_DRIVER:
        raise ResourceError(f"{found}, and sametoken needs 12.0. {_INSTALL}")
    if version < _MIN_DRIVER_FOR_BINDINGS_13 and cu.CUDA_VERSION >= 13000:
        raise ResourceError(
            f'{found}, which is too old for cuda-bindings 13. {_INSTALL}, or run: pip install "cuda-bindings>=12.8,<13"'
        )


def check_process() -> None:
    """A forked child inherits the driver's handles, but cannot use them, and pinned memory may be missing in it."""
    if _is_forked:
        raise ResourceError(_FORKED)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the result of one of the driver's functions, or a tuple if it has several, and raises its error."""
    results = function(*arguments)
    if results[0]:
        raise error_for(results[0], function.__name__)
    return results[1] if len(results) == 2 else results[1:]


def error_for(status: Any, function_name: str, log: str = "") -> Exception:
    name = status.name.removeprefix("CUDA_ERROR_")
    detail = f"({function_name} gave {status.name})" + (f"\n{log}" if log else "")
    if name == "OUT_OF_MEMORY":
        return OutOfMemoryError(
            f"the GPU is out of memory. Lower cache_tokens or max_num_batched_tokens, or free some of it {detail}"
        )
    if name in _STICKY_ERRORS:
        return DeviceLostError(f"{_STICKY_ERRORS[name]} {detail}")
    return ResourceError(f"{_EXPLANATIONS.get(name, 'the NVIDIA driver refused a call')} {detail}")


class Context:
    """A GPU's primary context, which torch uses too. It lasts as long as the process, and so do its kernels.

    `with context:` makes it the calling thread's current one, and then restores the one before.
    """

    def __init__(self, gpu: Any) -> None:
        self.handle = call(cu.cuDevicePrimaryCtxRetain, gpu)

    def __enter__(self) -> None:
        check_process()
        call(cu.cuCtxPushCurrent, self.handle)

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def release_with(self, owner: object, release: Callable[..., object], *arguments: Any) -> None:
        """Calls `release` when `owner` is collected, in whichever thread that happens.

        Nothing is released at exit, when the driver may have shut down, or in a forked child, or after a fault.
        """
        weakref.finalize(owner, self._release, release, arguments).atexit = False

    def _release(self, release: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        with contextlib.suppress(ResourceError), self:
            release(*arguments)


def _after_fork() -> None:
    global _is_forked, _start_lock
    _is_forked, _start_lock = _has_started, threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
