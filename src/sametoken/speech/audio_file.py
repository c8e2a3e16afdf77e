"""Decodes whatever FFmpeg can, through PyAV, a little at a time."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..utils.extras import require_extra
from .channels import BLOCK, mono
from .headers import read_sizes
from .log_mel import SAMPLE_RATE

# A playlist names other files and addresses. With no protocol allowed, only the given file is ever read.
_OPTIONS = {"protocol_whitelist": "none"}
_TRACK_LENGTHS = {"flac", "mp4", "ape", "tta", "wv"}  # formats whose header has the audio track's exact length
_FILE_LENGTHS = {"matroska", "flv", "asf"}  # and those in which it may have the longest track's
_SLACK_SECONDS = 0.25  # for a codec's delay, or a tag that looks like a bad packet
_SLACK_FILE_SECONDS = 1  # for a last picture or packet whose duration is not stored
_SLACK_BYTES = 256  # some programs count the header among the samples
_LONGEST_GAP_SECONDS = 600  # a longer jump is taken for a clock that was reset


class SoundFile:
    """The first audio track. Its errors say what is wrong, and leave naming the file to the caller."""

    def __init__(self, file: BinaryIO, channel: int | None = None) -> None:
        require_extra("reading audio files", "audio", "av")
        import av

        self._av, self._file, self._channel = av, file, channel
        with self._errors("it is not audio in a known format, or it is damaged"):
            self._start, self._sizes = file.tell(), read_sizes(file)
            self._container = self._open(file)
        self.expected_seconds = max(self._container.duration or 0, 0) / av.time_base
        self._seconds = self._lost_seconds = self._first_loss = self._end_of_tracks = 0.0

    def chunks(self) -> Generator[NDArray[np.float32], None, None]:
        """Gaps are filled with silence, so that times stay the file's. Loss is reported after all that can be read."""
        with self._container, self._errors("it is damaged"):
            if not self._container.streams.audio:
                raise ArgumentError("it has no audio track")
            # Streams that were joined end to end may change their rate or layout on the way.
            for _, frames in itertools.groupby(self._frames(), _format_of):
                yield from mono(_in_blocks(self._resampled(frames)), self._channel)
            self._check_whole()

    def _open(self, file: Any) -> Any:
        # Before version 19, PyAV fails on a tag that is not UTF-8 unless it is told not to. 19 has no such option.
        is_old = int(self._av.__version__.partition(".")[0]) < 19
        tags: dict[str, Any] = {"metadata_errors": "ignore"} if is_old else {}
        return self._av.open(file, "r", container_options=_OPTIONS, **tags)

    def _frames(self) -> Iterator[Any]:
        track = self._container.streams.audio[0]
        for packet in self._container.demux():
            if packet.pts is not None and packet.time_base:
                end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                self._end_of_tracks = max(self._end_of_tracks, end)
            try:
                yield from packet.decode() if packet.stream is track else ()
            except self._av.FFmpegError:
                self._first_loss = self._first_loss if self._lost_seconds else self._seconds
                self._lost_seconds += float((packet.duration or 0) * packet.time_base)

    def _resampled(self, frames: Iterable[Any]) -> Iterator[NDArray[np.float32]]:
        """Pieces of [sample, channel]."""
        origin = (self._container.start_time or 0) / self._av.time_base
        resampler = self._av.AudioResampler("flt", rate=SAMPLE_RATE)
        for frame in frames:
            gap = 0 if frame.time is None else frame.time - origin - self._seconds
            if _SLACK_SECONDS < gap <= _LONGEST_GAP_SECONDS:
                self._seconds += gap
                yield np.broadcast_to(np.float32(0), (round(gap * SAMPLE_RATE), len(frame.layout.channels)))
            self._seconds += frame.samples / frame.sample_rate
            yield from map(_samples_of, resampler.resample(frame))
        yield from map(_samples_of, resampler.resample(None))

    def _check_whole(self) -> None:
        stream, formats = self._container.streams.audio[0], set(self._container.format.name.split(","))
        length = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else 0
        is_short = self._seconds < length - _SLACK_SECONDS
        if formats & _TRACK_LENGTHS and is_short:
            raise _cut_short(f"{length:.0f} s")
        # An MP3's stated size may include tags that have since been removed.
        if self._sizes.actual < self._sizes.stated - _SLACK_BYTES and (is_short or "mp3" not in formats):
            raise _cut_short(f"{self._sizes.stated:,} bytes, and it has {self._sizes.actual:,}")
        if formats & _FILE_LENGTHS and (length := self._stated_seconds()) > self._end_of_tracks + _SLACK_FILE_SECONDS:
            raise _cut_short(f"{length:.0f} s")
        if self._lost_seconds > _SLACK_SECONDS:
            raise ArgumentError(f"it is damaged: {self._lost_seconds:.1f} s are lost, from {self._first_loss:.0f} s on")

    def _stated_seconds(self) -> float:
        """Where a header has no length, FFmpeg guesses one from the file's size, unless it cannot seek."""
        self._file.seek(self._start)
        with self._open(SimpleNamespace(read=self._file.read)) as container:
            return float((container.duration or 0) / self._av.time_base)

    @contextlib.contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except ArgumentError:
            raise
        except (self._av.FFmpegError, OSError, ValueError) as error:
            raise ArgumentError(f"{what} ({getattr(error, 'strerror', None) or error})") from None


def _cut_short(promise: str) -> ArgumentError:
    return ArgumentError(f"it is damaged or cut short: its header promises {promise}")


def _format_of(frame: Any) -> tuple[Any, ...]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _samples_of(frame: Any) -> NDArray[np.float32]:
    return np.asarray(frame.to_ndarray().reshape(frame.samples, -1))


def _in_blocks(pieces: Iterator[NDArray[np.float32]]) -> Iterator[NDArray[np.float32]]:
    """The same samples give the same blocks, whatever the size of a format's packets."""
    held, room = list[NDArray[np.float32]](), BLOCK
    for piece in pieces:
        while len(piece) >= room:
            yield np.concatenate([*held, piece[:room]])
            held, piece, room = [], piece[room:], BLOCK
        held.append(piece)
        room -= len(piece)
    if room < BLOCK:
        yield np.concatenate(held)
