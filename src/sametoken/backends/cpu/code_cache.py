"""Keeps compiled kernels in the user's cache folder."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ...utils import weight_types

_log = logging.getLogger("sametoken")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cached_code(name: str, toolchain: str, compile_code: Callable[[], bytes]) -> bytes:
    """The machine code called `name`: from disk if it is there and whole, else compiled now and stored."""
    root = os.environ.get("SAMETOKEN_CACHE_DIR") or platformdirs.user_cache_dir("sametoken", appauthor=False)
    folder = Path(root, "kernels", _version(toolchain))
    try:
        stored = (folder / name).read_bytes()
    except OSError:
        stored = b""
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(code).digest() == checksum:
        return code
    _say_once("sametoken: compiling kernels for this CPU. Later runs reuse them.")
    code = compile_code()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.chmod(file.name, 0o644)  # a cache filled while an image is built is often read by another user
        os.replace(file.name, folder / name)
    except OSError as error:
        _say_once(
            f"sametoken: cannot store compiled kernels in {folder} ({error.strerror}), so every run compiles them."
            " Set SAMETOKEN_CACHE_DIR to a writable folder."
        )
    return code


@functools.cache
def _version(toolchain: str) -> str:
    """Kernels inline one another and share constants, so the key covers every backend file and the weight types."""
    digest = hashlib.sha256(toolchain.encode())
    here = Path(__file__).parent
    for path in [*sorted([*here.parent.glob("*.py"), *here.rglob("*.py")]), Path(weight_types.__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:24]


@functools.cache
def _say_once(message: str) -> None:
    _log.warning(message)
