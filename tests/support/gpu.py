"""The `gpu` fixture: a real GPU if there is one, and otherwise Triton's interpreter in its place."""

import contextlib
import os
import time
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from sametoken.backends.cuda import device

HAS_GPU = torch.cuda.is_available()
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")]
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported, which transformers may do


def on_gpu(*values):
    """A test's case that is too slow for the interpreter, or would prove nothing there."""
    return pytest.param(*values, marks=NEEDS_GPU)


class HostDevice(device.Device):
    """Host memory, handed out full of NaN and -1 so that a read of what nothing wrote shows."""

    free = 1 << 26

    def __init__(self, name="cuda"):
        super().__init__(torch.device("cpu"), "stand-in")

    def active(self):
        return np.errstate(all="ignore")

    def free_bytes(self):
        return self.free

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        if tensor.numel():
            tensor.view(torch.uint8).fill_(255)
        return tensor

    def capture(self, launch):
        return launch

    def mark(self):
        now = time.perf_counter()
        return mock.NonCallableMock(now=now, query=lambda: True, elapsed_time=lambda end: 1e3 * (end.now - now))

    def _pinned(self, tensor):
        return tensor


@contextlib.contextmanager
def interpreting():
    """Mends what the interpreter lacks: bfloat16, and a product whose order does not depend on a row's place."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, patch_language = builder.cast_impl, interpreter._patch_lang

    def values(tensor):
        return tensor.data.view(ml_dtypes.bfloat16) if tensor.dtype.scalar == tl.bfloat16 else tensor.data

    def cast_to_nearest(self, source, target):
        if target.scalar == tl.bfloat16:
            return handle(values(source).astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = handle(values(source).astype(np.float32), tl.float32)
        return cast(self, source, target)

    def dot(self, a, b, total, *_):
        product = np.einsum("ik,kj->ij", values(a).astype(np.float32), values(b).astype(np.float32, order="C"))
        return handle(product + total.data, tl.float32)

    def call(self, *arguments, **named):
        """Patching the language again for every call of a function would take most of the time."""
        if self.fn.__module__.startswith("triton.") and tl.core.is_builtin(tl.core.full):
            patch_language(self.fn)
        return self.rewrite()(*arguments, **named)

    with (
        mock.patch.multiple(builder, cast_impl=cast_to_nearest, create_dot=dot),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        mock.patch.object(device, "find_gpu", HostDevice),
    ):
        yield


@pytest.fixture
def gpu():
    pytest.importorskip("triton")
    with contextlib.nullcontext() if HAS_GPU else interpreting():
        yield "cuda"


@pytest.fixture
def unchecked_gpu(gpu):
    """The self-check takes the interpreter several seconds for each load."""
    with contextlib.nullcontext() if HAS_GPU else mock.patch("sametoken.engine.self_check.check"):
        yield gpu
