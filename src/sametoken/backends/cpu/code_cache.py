"""Keeps compiled kernels, and what else holds only for this CPU and this source, in the user's cache folder."""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from ...utils import machine, weight_types
from .simd.toolchain import TOOLCHAIN

_log = logging.getLogger("sametoken")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(machine.cache_folder(), "kernels", _version(TOOLCHAIN))


def read(name: str) -> bytes | None:
    """The entry, if it is there, whole, and was written under this name."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if _checksum(name, data) == checksum else None


def write(name: str, data: bytes) -> None:
    """Replaces the entry in one step. If the folder is read-only or full, that is reported and nothing is left."""
    place = folder()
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
        if read(name) is None:  # Windows cannot replace a file that another process is reading
            say_once(
                f"sametoken: cannot store compiled kernels in {place} ({error.strerror}), so every run compiles them."
                " Set SAMETOKEN_CACHE_DIR to a writable folder."
            )


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + data).digest()


@functools.cache
def _version(toolchain: str) -> str:
    """Kernels inline one another and share constants, so the key covers every backend file and the weight types."""
    digest = hashlib.sha256(toolchain.encode())
    here = Path(__file__).parent
    for path in [*sorted([*here.parent.glob("*.py"), *here.rglob("*.py")]), Path(weight_types.__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


@functools.cache
def say_once(message: str) -> None:
    _log.warning(message)
