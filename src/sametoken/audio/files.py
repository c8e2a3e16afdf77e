"""Decodes whatever FFmpeg can, through PyAV, a little at a time."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..extras import require_extra
from ..models.mel import SAMPLE_RATE

# A playlist names other files and addresses. With no protocol allowed, only the given file is ever read.
_OPTIONS = {"protocol_whitelist": "none"}


class SoundFile:
    """The first audio track. Its errors say what is wrong, and leave naming the file to the caller."""

    def __init__(self, file: BinaryIO) -> None:
        require_extra("reading audio files", "audio", "av")
        import av

        self._av = av
        with self._errors("it is not audio in a known format, or it is damaged"):
            self._container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
        self.expected_seconds = max(self._container.duration or 0, 0) / av.time_base

    def chunks(self) -> Generator[NDArray[np.float32], None, None]:
        with self._container, self._errors("it is damaged"):
            if not self._container.streams.audio:
                raise ArgumentError("it has no audio track")
            # Streams that were joined end to end may change their rate or layout on the way.
            for _, frames in itertools.groupby(self._container.decode(audio=0), _format_of):
                resampler = self._av.AudioResampler("flt", rate=SAMPLE_RATE)
                for frame in itertools.chain(frames, [None]):
                    yield from map(_mono, resampler.resample(frame))

    @contextlib.contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except ArgumentError:
            raise
        except (self._av.FFmpegError, OSError, ValueError) as error:
            raise ArgumentError(f"{what} ({getattr(error, 'strerror', None) or error})") from None


def _format_of(frame: Any) -> tuple[Any, ...]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _mono(frame: Any) -> NDArray[np.float32]:
    """The channels' mean. FFmpeg's own mix would make equal channels louder than one of them."""
    channels = frame.to_ndarray().reshape(frame.samples, -1)
    return np.asarray(channels.mean(axis=1, dtype=np.float64), np.float32)
