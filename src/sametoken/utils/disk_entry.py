"""The format of one file in the disk cache: arrays of bytes, a JSON description, its length, and a checksum.

Each array starts at a multiple of 64 bytes, and something follows the last, since a kernel may read a vector past its
end. The checksum is XXH3's, and covers the entry's name and every byte before it.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from . import machine

Bytes: TypeAlias = NDArray[np.uint8]

_ALIGNMENT = 64
_CHUNK_BYTES = 8 << 20  # are hashed by one thread. Written at once, they also get huge pages from most file systems
_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 16


class Entry(NamedTuple):
    arrays: Sequence[Bytes]
    description: Any = None  # plain JSON data


def encoded_bytes(entry: Entry) -> int:
    return sum(map(len, _pieces(entry))) + _CHECKSUM_BYTES


def write_entry(file: IO[bytes], name: str, entry: Entry) -> None:
    digests = []
    for chunk in _chunks(_pieces(entry)):
        digests.append(xxhash.xxh3_128_digest(chunk.data))
        file.write(chunk.data)
    file.write(_checksum(name, digests))


def decode_entry(contents: Bytes, name: str) -> Entry | None:
    """The entry, whose arrays are views of a file's contents. None if the file is damaged or was another entry's."""
    body, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
    if _checksum(name, _chunk_digests(body)) != checksum.tobytes():
        return None
    (length,) = _LENGTH.unpack(body[-_LENGTH.size :].data)
    sizes, description = json.loads(body[-_LENGTH.size - length : -_LENGTH.size].tobytes())
    starts = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    return Entry([body[start : start + size] for start, size in zip(starts, sizes, strict=False)], description)


def _pieces(entry: Entry) -> Iterator[Bytes]:
    zeros = np.zeros(_ALIGNMENT, np.uint8)
    for array in entry.arrays:
        yield from (array, zeros[: -len(array) % _ALIGNMENT])
    text = json.dumps([list(map(len, entry.arrays)), entry.description]).encode()
    yield from (zeros, np.frombuffer(text + _LENGTH.pack(len(text)), np.uint8))


def _chunks(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """A piece may be anything that can be sliced and that NumPy can read, such as a GPU's memory."""
    held, room = list[Bytes](), _CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room:
            yield np.concatenate([*held, piece[:room]]) if held else np.asarray(piece[:room])
            held, piece, room = [], piece[room:], _CHUNK_BYTES
        held.append(piece)
        room -= len(piece)
    if room < _CHUNK_BYTES:
        yield np.concatenate(held)


def _chunk_digests(body: Bytes) -> list[bytes]:
    chunks = [body[start : start + _CHUNK_BYTES].data for start in range(0, len(body), _CHUNK_BYTES)]
    if len(chunks) < 2:
        return list(map(xxhash.xxh3_128_digest, chunks))
    with ThreadPoolExecutor(machine.num_cores()) as threads:
        return list(threads.map(xxhash.xxh3_128_digest, chunks))


def _checksum(name: str, chunk_digests: list[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join([name.encode(), *chunk_digests]))
