"""Which kind of device a kernel is being lowered for. Types do not depend on it, and instructions do.

On a CPU, one thread holds all 16 lanes of a vector. On a GPU each lane is a thread, so a vector has one element there,
and the 16 threads of a *lane group* each compute their own copy of every scalar.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from ..constants import LANES

_is_gpu = ContextVar("is_gpu", default=False)


def on_gpu() -> bool:
    return _is_gpu.get()


def lanes_per_thread() -> int:
    return 1 if on_gpu() else LANES


@contextlib.contextmanager
def lowering_for_gpu() -> Iterator[None]:
    token = _is_gpu.set(True)
    try:
        yield
    finally:
        _is_gpu.reset(token)
