"""Tells, without reading all of it, whether a file is the one that an earlier process read."""

import contextlib
import os
import sys
import time
from pathlib import Path

import xxhash

_SAMPLE_BYTES, _NUM_SAMPLES = 4096, 64
_SECOND_NS, _TICK_NS = 10**9, 20 * 10**6  # file systems count time in ticks of up to 16 ms, or in one or two seconds


class FileVersion:
    """The file that a path leads to now. Make one before anything is read from that file."""

    def __init__(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # one that has just been written, as by a download, is worth a short wait
            if 0 <= (age_ns := time.time_ns() - path.stat().st_ctime_ns) < _TICK_NS:
                time.sleep((_TICK_NS - age_ns) / _SECOND_NS)
        self._path, self._status = path, _settled_status(path)

    def identity(self) -> str | None:
        """It differs after any edit or replacement. None if there has been one since, or one might not show.

        Samples of the contents tell apart the files of images, whose times and numbers may be fixed. On Windows, where
        a program can restore every time of a file that it has edited, they are all of the contents.
        """
        digest = xxhash.xxh3_128()
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            stride = _SAMPLE_BYTES if sys.platform == "win32" else max(_SAMPLE_BYTES, size // _NUM_SAMPLES)
            for start in range(0, size, stride):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
            if self._status and self._status == _settled_status(self._path):
                return f"{self._status} {digest.hexdigest()}"
        return None


def _settled_status(path: Path) -> tuple[int, ...] | None:
    """None for a file that was changed within this tick of its clock, since another change would leave no trace."""
    now_ns = time.time_ns()
    try:
        status = path.stat()
    except OSError:
        return None
    if now_ns - status.st_ctime_ns < (_TICK_NS if status.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
