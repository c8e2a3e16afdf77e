"""A private folder of checked entries, which processes share without locks.

An entry is written under a temporary name and then renamed, and is never changed after that. So a reader sees all of
it or none, and deleting one does not disturb a process that has it mapped. Its modification time says when it was last
used. No failure of the disk raises: a reader gets None, and the first failure to write is logged.
"""

import contextlib
import functools
import hashlib
import logging
import mmap
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import psutil

from ..version import __version__
from .disk_entry import Bytes, Entry, decode_entry, encoded_bytes, write_entry
from .machine import format_bytes

_NAME = re.compile(r"[0-9a-f]{64}(-(?P<writer>[0-9]{1,9})-\w+\.tmp)?")  # no other file is ever deleted
_SCANS_PER_FILL = 32  # listing the folder is slow, so each time makes room for this share of it
_MAX_KEPT_FREE, _KEPT_FREE_SHARE = 10**9, 0.05  # of the disk
_RETRY_SECONDS = 60
_USER = 0 if sys.platform == "win32" else os.geteuid()

_log = logging.getLogger("sametoken")


class DiskStore:
    def __init__(self, root: Path, max_bytes: int) -> None:
        """Each user has a folder of their own in `root`, which may be shared and hold other files."""
        self.folder, self._max_bytes = root.absolute() / f"disk-cache-{_USER}", max_bytes
        self._room = 0  # in bytes that may be written before the folder is listed again
        self._kept: set[str] = set()
        self._failed_bytes, self._retry_time = 0, 0.0  # of the last write that failed
        self._has_warned = False

    def read(self, key: bytes) -> Entry | None:
        return self._open(_name(key), lambda file: np.frombuffer(file.read(), np.uint8))

    def map(self, key: bytes) -> Entry | None:
        """As `read`, with read-only arrays whose memory all processes share. This store will not evict the entry."""
        if entry := self._open(_name(key), _mapped):
            self._kept.add(_name(key))
            self.touch(key)
        return entry

    def keep(self, key: bytes) -> None:
        """Never evict this entry, nor let it grow old while this store writes others."""
        self._kept.add(_name(key))

    def __contains__(self, key: bytes) -> bool:
        """Whether there is a file. It may yet turn out to be damaged."""
        return os.path.exists(self.folder / _name(key))

    def touch(self, key: bytes, used_ns: int | None = None) -> bool:
        """Note that an entry was used, now or at that time. False if there is none."""
        try:
            os.utime(self.folder / _name(key), ns=(used_ns or time.time_ns(),) * 2)
        except OSError:
            return key in self
        return True

    def may_take(self, num_bytes: int) -> bool:
        """False for a while after arrays of this size could not be written, so that a full disk wastes little time."""
        return num_bytes < self._failed_bytes or time.monotonic() >= self._retry_time

    def write(self, key: bytes, entry: Entry, used_ns: int | None = None) -> bool:
        """Whether it was stored."""
        name, temporary = _name(key), None
        try:
            self._make_folder()
            self._make_room(encoded_bytes(entry))
            descriptor, temporary = tempfile.mkstemp(".tmp", f"{name}-{os.getpid()}-", self.folder)
            with open(descriptor, "wb") as file:
                write_entry(file, name, entry)
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it already
                os.replace(temporary, self.folder / name)
        except OSError as error:
            self._room, self._failed_bytes = 0, sum(map(len, entry.arrays))
            self._retry_time = time.monotonic() + _RETRY_SECONDS
            self._warn(error.strerror or str(error))
            return False
        finally:
            if temporary:
                _remove(temporary)
        return self.touch(key, used_ns)

    def _open(self, name: str, contents_of: Callable[[IO[bytes]], Bytes]) -> Entry | None:
        """An entry that cannot be used is deleted, so that it will be written again."""
        path, entry = self.folder / name, None
        try:
            if not _is_private(self.folder.lstat()):
                return None
            if stat.S_ISREG((listed := path.lstat()).st_mode) and listed.st_size:
                with contextlib.suppress(PermissionError), path.open("rb") as file:
                    entry = decode_entry(contents_of(file), name) if _is_private(os.fstat(file.fileno())) else None
        except OSError:
            return None
        if entry is None:
            _log.info("sametoken: %s is damaged or not private, so it is computed again", path)
            _remove(path)
        return entry

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(status := self.folder.lstat()) and status.st_uid == _USER and stat.S_ISDIR(status.st_mode):
            self.folder.chmod(0o700)
        if not _is_private(self.folder.lstat()):
            raise OSError("it is a link, or other users own it or have access to it")

    def _make_room(self, num_bytes: int) -> None:
        """Evicts the least recently used entries. It also keeps a little of the disk free for others."""
        if num_bytes > self._room:
            kept_bytes, evictable = self._list()
            used, disk = kept_bytes + sum(size for _, size, _ in evictable), shutil.disk_usage(self.folder)
            fitting = used + disk.free - min(_MAX_KEPT_FREE, int(disk.total * _KEPT_FREE_SHARE))
            if (needed := kept_bytes + num_bytes) > self._max_bytes:
                raise OSError(f"it needs {format_bytes(needed)}, and disk_cache_gb is {self._max_bytes / 1e9:g}")
            if needed > fitting:
                raise OSError(f"it needs {format_bytes(num_bytes)}, and the disk is nearly full")
            limit = min(self._max_bytes, fitting)
            self._room = max(num_bytes, (limit - kept_bytes) // _SCANS_PER_FILL)
            for _, size, path in sorted(evictable):
                if used + self._room > limit and _remove(path):
                    used -= size
        self._room -= num_bytes

    def _list(self) -> tuple[int, list[tuple[int, int, str]]]:
        """The bytes of the entries that are kept, and each other's time of use, size and path.

        What a process that has ended left half written is deleted.
        """
        kept_bytes, evictable = 0, []
        for file in list(os.scandir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                if not (found := _NAME.fullmatch(file.name)):
                    continue
                status = file.stat(follow_symlinks=False)
                if file.name in self._kept:
                    kept_bytes += status.st_size
                    os.utime(file.path)
                elif found["writer"] and not psutil.pid_exists(int(found["writer"])):
                    _remove(file.path)
                else:
                    evictable.append((status.st_mtime_ns, status.st_size, file.path))
        return kept_bytes, evictable

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "sametoken: cannot write to the disk cache in %s (%s). Outputs are not affected, only speed."
            _log.warning(message, self.folder, reason)


def _name(key: bytes) -> str:
    return hashlib.sha256(_source_digest() + key).hexdigest()


@functools.cache
def _source_digest() -> bytes:
    """Loaders, models and kernels all decide what an entry holds, so only the same code reads it."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(map(str, Path(__file__).parents[1].rglob("*.py"))):
        digest.update(Path(path).read_bytes())
    return digest.digest()


def _is_private(status: os.stat_result) -> bool:
    """Windows has no owners or modes here. Its files take the access rights of their folder."""
    has_access = sys.platform != "win32" and (status.st_uid != _USER or status.st_mode & 0o077)
    return not has_access and not stat.S_ISLNK(status.st_mode)


def _mapped(file: IO[bytes]) -> Bytes:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _remove(path: str | Path) -> bool:
    """Whether it is gone. Windows keeps a file that is mapped."""
    try:
        Path(path).unlink(missing_ok=True)
    except OSError:
        return False
    return True
