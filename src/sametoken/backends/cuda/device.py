"""All that is asked of CUDA itself: memory, transfers, graphs and clocks."""

import contextlib
import gc
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import ResourceError
from ...utils.machine import format_bytes

_MIN_CAPABILITY = (8, 0)  # for bfloat16 and TF32 on tensor cores
_capture_lock = threading.Lock()


def find_gpu(name: str) -> "Device":
    """`name` is "cuda", which is the first GPU, or "cuda:N"."""
    if torch.version.cuda is None:
        raise ResourceError(f"device={name!r} needs a CUDA build of torch, and {torch.__version__} is not one")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= count:
        found = f"only {count}" if count else "none. Check the driver and CUDA_VISIBLE_DEVICES"
        raise ResourceError(
            f"device={name!r} needs {f'{index + 1} GPUs' if index else 'a GPU'}, and torch finds {found}"
        )
    model, (major, minor) = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    if (major, minor) < _MIN_CAPABILITY:
        raise ResourceError(f"the {model} has compute capability {major}.{minor}, and the kernels need 8.0 or later")
    return Device(torch.device("cuda", index), model)


class Device:
    """Work goes to the GPU's default stream, so it runs in the order in which any thread gave it."""

    def __init__(self, where: torch.device, model: str) -> None:
        self.where, self.model = where, model

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Transfers, launches and clocks need this around them."""
        with torch.cuda.device(self.where), torch.cuda.stream(torch.cuda.default_stream(self.where)):
            yield

    def free_bytes(self) -> int:
        unused = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
        return int(torch.cuda.mem_get_info(self.where)[0] + unused)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        try:
            with torch.inference_mode(False):  # a tensor made in that mode could not be written outside it
                return torch.empty(tuple(shape), dtype=dtype, device=self.where)
        except torch.OutOfMemoryError:
            raise ResourceError(
                f"the {self.model} has no room for {format_bytes(math.prod(shape) * dtype.itemsize)} more."
                " Lower cache_tokens or max_num_batched_tokens, or free some GPU memory"
            ) from None

    def send(self, values: NDArray[Any], target: torch.Tensor | None = None) -> torch.Tensor:
        """Does not wait for the GPU. torch keeps the pinned copy until the transfer has ended."""
        source = torch.from_numpy(np.ascontiguousarray(values))
        target = self.empty(source.shape, source.dtype) if target is None else target
        return target.copy_(self._pinned(source), non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> NDArray[Any]:
        """Waits for the GPU."""
        return np.asarray(tensor.to("cpu", copy=True).numpy())

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """A function that repeats the launches without Python between them. The kernels must have been compiled."""
        graph = torch.cuda.CUDAGraph()
        with (
            _capture_lock,
            _no_collection(),
            torch.inference_mode(False),
            torch.cuda.stream(torch.cuda.Stream(self.where)),
        ):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        replay: Callable[[], None] = graph.replay
        return replay

    def mark(self) -> Any:
        """An event, which takes the time when the GPU gets this far."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph would spoil the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
