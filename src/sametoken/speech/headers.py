"""The size in bytes that an audio file's header states.

FFmpeg does not pass it on. For these formats it measures the file, so one that was cut short would seem whole.
"""

import io
import re
import struct
from typing import BinaryIO, NamedTuple

_MOST_CHUNKS = 1024  # before the samples
_PLACEHOLDER_RANGE = 1 << 24
_HAS_FRAMES_AND_BYTES = 3


class _Chunks(NamedTuple):
    """The layout of a file that is a run of chunks, each with a name and a size."""

    first: int
    header: struct.Struct
    alignment: int
    counts_header: bool = False


_RIFF, _BIG_ENDIAN_RIFF = _Chunks(12, struct.Struct("<4sI"), 2), _Chunks(12, struct.Struct(">4sI"), 2)
_LAYOUTS = {
    b"RIFF": _RIFF,  # WAV and AVI
    b"RIFX": _BIG_ENDIAN_RIFF,
    b"FORM": _BIG_ENDIAN_RIFF,  # AIFF
    b"caff": _Chunks(8, struct.Struct(">4sQ"), 1),
    b"riff": _Chunks(40, struct.Struct("<4s12xQ"), 8, counts_header=True),  # Wave64
}


class Sizes(NamedTuple):
    stated: int  # 0 if the header does not say
    actual: int


def read_sizes(file: BinaryIO) -> Sizes:
    """From the file's position on, to which it returns."""
    start = file.tell()
    stated_end = _stated_end(file, _skip_tag(file, start))
    file.seek(0, io.SEEK_END)
    sizes = Sizes(max(stated_end - start, 0), file.tell() - start)
    file.seek(start)
    return sizes


def _skip_tag(file: BinaryIO, start: int) -> int:
    """An ID3 tag states its size in four bytes of seven bits."""
    head = _read(file, start, 10)
    size = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(reversed(head[6:])))
    return start + 10 + size if head.startswith(b"ID3") else start


def _stated_end(file: BinaryIO, start: int) -> int:
    head = _read(file, start, 64)
    if layout := _LAYOUTS.get(head[:4]):
        return _end_of_samples(file, start + layout.first, layout)
    if head[:4] in (b"RF64", b"BW64"):
        return _end(start, int.from_bytes(head[20:28], "little"))
    if head.startswith(b".snd"):
        return _end(start + int.from_bytes(head[4:8]), int.from_bytes(head[8:12]))
    # An MP3's first frame may be a table of contents.
    if found := re.match(rb"\xff.{12,37}?(?:Xing|Info)...(.)....(....)", head, re.DOTALL):
        has_size = found[1][0] & _HAS_FRAMES_AND_BYTES == _HAS_FRAMES_AND_BYTES
        return _end(start, int.from_bytes(found[2])) if has_size else 0
    return _end(start, int.from_bytes(head[46:50])) if head[36:40] == b"VBRI" else 0


def _end_of_samples(file: BinaryIO, position: int, layout: _Chunks) -> int:
    for _ in range(_MOST_CHUNKS):
        head = _read(file, position, layout.header.size + 4)
        name, size = layout.header.unpack_from(head)
        body = position if layout.counts_header else position + layout.header.size
        if name in (b"data", b"SSND") or (name == b"LIST" and head.endswith(b"movi")):
            return _end(body, size)
        if not any(name) or not _end(body, size):
            break
        position = body + size + -size % layout.alignment
    return 0


def _end(start: int, size: int) -> int:
    """0 for a placeholder. A program that writes to a pipe cannot know the size, and gives about the largest."""
    is_placeholder = size >= 1 << 48 or any(abs(size - limit) <= _PLACEHOLDER_RANGE for limit in (1 << 31, 1 << 32))
    return 0 if is_placeholder else start + size


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    """Zeros stand for what lies past the end."""
    file.seek(0, io.SEEK_END)
    file.seek(min(position, file.tell()))
    return file.read(count).ljust(count, b"\0")
