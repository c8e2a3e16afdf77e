"""A GPU, with all that is asked of it: memory, transfers, kernels, graphs and clocks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ...errors import ResourceError
from . import driver, memory
from .commands import Array, Command, check_fit, copy_addresses
from .driver import Context, call, cu
from .functions import Function, load_function
from .graphs import Graph
from .memory import DeviceArray
from .streams import Event, Stream

__all__ = ["Device", "Event", "Function", "Graph", "find_gpu", "has_gpu"]

_MIN_CAPABILITY = (8, 0)  # the kernels' PTX is for sm_80


def find_gpu(name: str) -> "Device":
    """`name` is "cuda", which is the first GPU, or "cuda:N". Each call gives a device with a stream of its own."""
    return Device(_usable_gpu(name))


def has_gpu() -> bool:
    """Whether "cuda" would be found. It takes none of the GPU's memory, but a later fork cannot use the GPU."""
    try:
        _usable_gpu("cuda")
    except Exception:
        return False
    return True


def _usable_gpu(name: str) -> Any:
    index, count = int(name.partition(":")[2] or 0), driver.start()
    if index >= count:
        needed, found = f"{index + 1} GPUs" if index else "a GPU", f"only {count}" if count else "none"
        raise ResourceError(
            f"device={name!r} needs {needed}, and the driver finds {found}. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    gpu = call(cu.cuDeviceGet, index)
    major, minor = _attribute(gpu, "COMPUTE_CAPABILITY_MAJOR"), _attribute(gpu, "COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < _MIN_CAPABILITY:
        raise ResourceError(
            f"the {_model(gpu)} has compute capability {major}.{minor}, and the kernels need 8.0 (Ampere) or later."
            " Use a newer GPU, or device='cpu'"
        )
    return gpu


def _attribute(gpu: Any, name: str) -> int:
    return int(call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu))


def _model(gpu: Any) -> str:
    return bytes(call(cu.cuDeviceGetName, 256, gpu)).partition(b"\0")[0].decode(errors="replace")


class Device:
    """All its work goes to one stream, so it runs in the order in which any thread gave it."""

    def __init__(self, gpu: Any) -> None:
        self.model = _model(gpu)
        self.num_multiprocessors = _attribute(gpu, "MULTIPROCESSOR_COUNT")
        self.max_shared_bytes = _attribute(gpu, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = Context(gpu)
        self._stream = Stream(self._context)
        self.before_next_work: Callable[[], None] | None = None
        """Set by a queue that holds work back. It starts that work, which a copy or a wait must come after."""

    def free_bytes(self) -> int:
        return memory.free_bytes(self._context)

    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike) -> DeviceArray:
        """An array of zeros. Freeing one waits for the GPU, so a step should reuse its arrays."""
        array = memory.empty_on_device(self._context, shape, dtype)
        if array.nbytes:
            with self._context:
                call(cu.cuMemsetD8Async, array.address, 0, array.nbytes, self._stream.handle)
        return array

    def pinned(self, shape: int | Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
        """Page-locked zeros on the host. Where a fork is possible, call `driver.check_process` before touching them."""
        return memory.pinned_zeros(self._context, shape, dtype)

    def upload(self, values: NDArray[Any], target: DeviceArray | None = None) -> DeviceArray:
        """Copies to a new array, or to the start of `target`. It waits, so `values` may change once it returns."""
        values = np.asarray(values, order="C")
        if target is None:
            target = memory.empty_on_device(self._context, values.shape, values.dtype)
        check_fit(values, target)
        if values.nbytes:
            self._enqueue(cu.cuMemcpyHtoDAsync, values.ctypes.data, target.address, values.nbytes)
            self.wait()
        return target

    def download(self, array: DeviceArray) -> NDArray[Any]:
        """Waits for the GPU."""
        values = np.empty(array.shape, array.dtype)
        self._enqueue(cu.cuMemcpyDtoHAsync, array.address, values.ctypes.data, array.nbytes)
        self.wait()
        return values

    def send(self, pinned: NDArray[Any], target: DeviceArray) -> None:
        """Does not wait. The GPU reads `pinned` later, so it must not change until a wait has passed this point."""
        self.copy(pinned, target)

    def copy(self, source: Array, target: Array) -> None:
        """Does what a `Copy` does in a graph, and does not wait."""
        if not isinstance(source, DeviceArray):
            function = cu.cuMemcpyHtoDAsync
        else:
            function = cu.cuMemcpyDtoDAsync if isinstance(target, DeviceArray) else cu.cuMemcpyDtoHAsync
        self._enqueue(function, *copy_addresses(source, target), source.nbytes)

    def load(self, ptx: str, name: str) -> Function:
        """Each PTX is compiled once for each GPU."""
        return load_function(self._context, ptx, name)

    def record(self, commands: Iterable[Command]) -> Graph:
        return Graph(self._stream, commands, self.max_shared_bytes)

    def wait(self) -> None:
        self._start_queued()
        self._stream.wait()

    def wait_for_started(self) -> None:
        self._stream.wait()

    def mark(self) -> Event:
        return self._stream.mark()

    def _start_queued(self) -> None:
        if start := self.before_next_work:
            start()

    def _enqueue(self, copy: Any, source: int, target: int, num_bytes: int) -> None:
        self._start_queued()
        if num_bytes:
            with self._context:
                call(copy, target, source, num_bytes, self._stream.handle)
