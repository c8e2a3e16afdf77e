"""One recording, read as a stream."""

import contextlib
import io
import numbers
import os
import shutil
import stat
import tempfile
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..utils import checks
from .audio_file import SoundFile
from .channels import check_channel
from .log_mel import SAMPLE_RATE

_ARRAY_CHUNK = 10 * SAMPLE_RATE
_LOUDEST = 100  # far above full scale: floats that still have the range of int16


def as_clips(audios: Any, channel: Any = None) -> list["Clip"]:
    """A lone path, file object or array is a batch of one."""
    is_lone = isinstance(audios, str | bytes | os.PathLike) or hasattr(audios, "read") or hasattr(audios, "shape")
    batch = [audios] if is_lone else checks.items("audios", audios)
    if batch and isinstance(batch[0], numbers.Number):
        batch = [batch]
    files = [id(audio) for audio in batch if hasattr(audio, "read")]
    if len(set(files)) < len(files):
        raise ArgumentError("a file object is given twice, and can be read only once")
    return [Clip(audio, f"audio {index}", channel) for index, audio in enumerate(batch)]


class Clip:
    """Making one reads the start, which finds most faults. A file that can be opened again is not kept open."""

    def __init__(self, audio: Any, default_name: str, channel: Any = None) -> None:
        self._channel = checks.optional_integer("channel", channel, 0)
        path = audio if isinstance(audio, str | os.PathLike) else getattr(audio, "name", None)
        self.name = os.fspath(path) if path and isinstance(path, str | os.PathLike) else default_name
        self.expected_seconds = 0.0  # as the file's header has it
        self.position = 0  # in samples
        self.error: ArgumentError | None = None  # why the samples end early
        self._audio, self._can_reopen = audio, False
        self._chunks, self._buffer = self._read(), np.zeros(0, np.float32)
        if not len(self.peek(1)):
            raise self.error or ArgumentError(f"{self.name}: it holds no sound")
        if self._can_reopen:
            self.close()
            self._chunks = self._read()

    def peek(self, count: int) -> NDArray[np.float32]:
        """The next `count` samples, or all that are left."""
        parts, total = [self._buffer], len(self._buffer)
        try:
            with checks.naming(self.name):
                while not self.error and total < count and (chunk := next(self._chunks, None)) is not None:
                    if not (np.abs(chunk) <= _LOUDEST).all():
                        raise ArgumentError("it has samples that are NaN, infinite or huge. Full scale is 1")
                    parts.append(chunk)
                    total += len(chunk)
        except ArgumentError as error:
            self.error = error
        self._buffer = np.concatenate(parts)
        return self._buffer[:count]

    def advance(self, count: int) -> None:
        self._buffer, self.position = self._buffer[count:], self.position + count

    def abandon(self) -> None:
        """Makes the samples end soon. Any thread may call it."""
        self.error = ArgumentError(f"{self.name}: its transcription was abandoned")

    def close(self) -> None:
        self._chunks.close()
        self._buffer = np.zeros(0, np.float32)

    def _read(self) -> Generator[NDArray[np.float32], None, None]:
        if isinstance(self._audio, str | os.PathLike) or hasattr(self._audio, "read"):
            with self._open() as given, _seekable(given) as file:
                sound = SoundFile(file, self._channel)
                self.expected_seconds = sound.expected_seconds
                yield from sound.chunks()
            return
        samples, self._can_reopen = _checked_array(self._audio), True
        check_channel(self._channel or 0, 1)
        self.expected_seconds, scale = len(samples) / SAMPLE_RATE, 2.0**-15 if samples.dtype.kind == "i" else 1.0
        for first in range(0, len(samples), _ARRAY_CHUNK):
            with np.errstate(over="ignore"):
                chunk = samples[first : first + _ARRAY_CHUNK].astype(np.float32) * scale
            yield chunk

    def _open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        if hasattr(self._audio, "read"):
            if isinstance(self._audio, io.TextIOBase):
                raise ArgumentError("it is open as text. Open it with 'rb'")
            return contextlib.nullcontext(self._audio)
        try:
            status = os.stat(self._audio)
            self._can_reopen = stat.S_ISREG(status.st_mode)  # a pipe cannot be
            return open(self._audio, "rb")
        except (OSError, ValueError) as error:
            raise _unreadable(error) from None


@contextlib.contextmanager
def _seekable(file: BinaryIO) -> Iterator[BinaryIO]:
    """A pipe is copied to disk, since an MP4 may have its index at the end."""
    with contextlib.ExitStack() as stack:
        try:
            if not (hasattr(file, "seekable") and file.seekable()):
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            start, is_empty = file.tell(), not file.read(1)
            file.seek(start)
        except (OSError, ValueError) as error:
            raise _unreadable(error) from None
        if is_empty:
            raise ArgumentError("it has been read to its end. Rewind it" if start else "it is empty")
        yield file


def _unreadable(error: Exception) -> ArgumentError:
    return ArgumentError(f"it cannot be read ({getattr(error, 'strerror', None) or error})")


def _checked_array(audio: Any) -> NDArray[Any]:
    try:
        samples = np.asarray(audio)
    except (TypeError, ValueError, RuntimeError):
        samples = np.asarray(None)
    if samples.dtype.kind not in "fiu" or not samples.ndim:
        raise ArgumentError(f"it must be a path, a file object or an array of samples, not {checks.describe(audio)}")
    if samples.ndim != 1:
        raise ArgumentError(f"an array must be one channel at 16 kHz, and this has the shape {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype != np.int16:
        raise ArgumentError(f"samples must be floats from -1 to 1 or int16, not {samples.dtype}")
    return samples
