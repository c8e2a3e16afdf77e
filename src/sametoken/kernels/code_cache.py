"""Keeps compiled kernels, and what else holds only for this CPU and this source, in the user's cache folder."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from ..utils import machine
from .language.cpu.toolchain import TOOLCHAIN

_log = logging.getLogger("sametoken")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SOURCES = ("kernels/*.py", "kernels/language/**/*.py", "utils/weight_types.py", "utils/scaled_blocks.py")
_CPU_SOURCES = ("kernels/cpu/*.py", "backends/cpu/**/*.py", "backends/matrices/*.py")


def folder(*, for_gpu: bool = False) -> Path:
    return Path(machine.cache_folder(), "kernels", _version(TOOLCHAIN, for_gpu))


def read(name: str, *, for_gpu: bool = False) -> bytes | None:
    """The entry, if it is there, whole, and was written under this name."""
    try:
        stored = (folder(for_gpu=for_gpu) / name).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if _checksum(name, data) == checksum else None


def write(name: str, data: bytes, *, for_gpu: bool = False) -> None:
    """Replaces the entry in one step. If the folder is read-only or full, that is reported and nothing is left."""
    place = folder(for_gpu=for_gpu)
    try:
        place.mkdir(parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=place)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, data) + data)
            os.chmod(temporary, 0o644)  # a cache filled while an image is built is often read by another user
            os.replace(temporary, place / name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
    except OSError as error:
        if read(name, for_gpu=for_gpu) is None:  # Windows cannot replace a file that another process is reading
            say_once(
                f"sametoken: cannot store compiled kernels in {place} ({error.strerror}), so every run compiles them."
                " Set SAMETOKEN_CACHE_DIR to a writable folder."
            )


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + data).digest()


@functools.cache
def _version(toolchain: str, for_gpu: bool) -> str:
    """Kernels inline one another and share constants, so the key covers all of them and the weight types.

    A CPU's entries include the tuner's plans, which also depend on the code that follows them.
    """
    digest = hashlib.sha256(f"{toolchain} {for_gpu}".encode())
    package = Path(__file__).parents[1]
    for pattern in (*_SOURCES, *(("kernels/cuda/*.py",) if for_gpu else _CPU_SOURCES)):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


@functools.cache
def say_once(message: str) -> None:
    _log.warning(message)
