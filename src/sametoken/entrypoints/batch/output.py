"""A job's output file, while the job writes it."""

import contextlib
import hashlib
import io
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import ArgumentError, ResourceError, SametokenError
from ...utils.extras import require_extra
from . import parquet
from .chain import Chain, Stored, read_stored
from .cut_off import CUT_OFF
from .formats import BINARY_SUFFIXES, PARQUET, binary_format
from .locks import remove_locked, try_lock

_SYNC_SECONDS, _CHUNK_BYTES = 10, 1 << 20
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_OTHER_SUFFIXES = (*BINARY_SUFFIXES, ".csv", ".tsv")


def open_output(path: Path) -> "Output":
    suffix = path.suffix.lower()
    if suffix in _PARQUET_SUFFIXES:
        return ParquetOutput(path)
    if suffix in _OTHER_SUFFIXES and not _has_contents(path):
        raise ArgumentError(f"a job writes JSON Lines or Parquet, not {suffix}. Name the output .jsonl or .parquet")
    return Output(path)


def has_begun(path: Path) -> bool:
    """Whether anything has been written to an output, or to its journal."""
    return _has_contents(path) or (bool(path.name) and _has_contents(_journal_of(path)))


class Output:
    """Opening it locks it. Nothing in it is changed before `begin`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """Where the records that are already there are read from."""
        self.chain, self.num_errors, self.num_cut_off = Chain(), 0, 0
        self._live, self._file, self._last_sync = path, _open_locked(path), time.monotonic()
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self._contents, self._size = hashlib.sha256(), 0

    def stored(self) -> Generator[Stored, None, None]:
        if self._is_regular:
            yield from read_stored(self.path)

    def count(self, record: Mapping[str, Any]) -> None:
        self.num_errors += bool(error := record.get("error"))
        self.num_cut_off += isinstance(error, dict) and error.get("code") == CUT_OFF

    def set_aside(self) -> Path:
        """Keep what is there under another name, which it returns, and start again."""
        names = (self.path.with_stem(f"{self.path.stem}.old{number or ''}") for number in itertools.count())
        kept = next(each for each in names if not each.exists())
        with self._errors():
            with open(self.path, "rb") as source, open(kept, "xb") as copy:
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
            self._empty()
        self.chain, self.num_errors, self.num_cut_off = Chain(), 0, 0
        return kept

    def begin(self, num_torn_bytes: int) -> None:
        """The records there are this job's. Drop that many bytes at the end, which a write left unfinished."""
        if self._is_regular:
            with self._errors():
                if num_torn_bytes:
                    self._file.truncate(self._file.seek(-num_torn_bytes, os.SEEK_END))
                if self._file.seek(0, os.SEEK_END):
                    self._file.seek(-1, os.SEEK_END)
                    _write_all(self._file, b"" if self._file.read(1) == b"\n" else b"\n")
                self._contents, self._size = _digest_of(self._file), self._file.tell()

    def write(self, record: dict[str, Any]) -> None:
        line = json.dumps(self.chain.sealed(record), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        with self._errors():
            self._keep_hold()
            _write_all(self._file, line)
        self._contents.update(line)
        self._size += len(line)
        self.count(record)
        if time.monotonic() > self._last_sync + _SYNC_SECONDS:
            self._sync()

    def finish(self, fields: Mapping[str, Any], source: Path | None) -> None:
        """All rows are written. The arguments are those of `parquet.write`."""
        with self._errors():
            self._keep_hold()
            if self._is_regular and _digest_of(self._file).digest() != self._contents.digest():
                raise self._changed("edited")
        self._sync()

    def close(self) -> None:
        self._file.close()

    def _empty(self) -> None:
        self._file.truncate(0)

    def _sync(self) -> None:
        with self._errors():
            if self._is_regular:
                os.fsync(self._file.fileno())
        self._last_sync = time.monotonic()

    def _keep_hold(self) -> None:
        """Make sure that the file of that name holds all that was written. An editor saves a copy in its place."""
        if not self._is_regular:
            return
        held = os.fstat(self._file.fileno())
        if held.st_size != self._size:
            raise self._changed("edited")
        if not self._live.exists():
            raise self._changed("moved or removed")
        if not os.path.samestat(held, self._live.stat()):
            self._take_over()

    def _take_over(self) -> None:
        """Go on in the copy, which gets the records that were written since it was made."""
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context(_open_locked(self._live))
            for file in (copy, self._file):
                file.seek(0)
            while chunk := copy.read(_CHUNK_BYTES):
                if chunk != self._file.read(len(chunk)):
                    raise self._changed("replaced by other contents")
            while chunk := self._file.read(_CHUNK_BYTES):
                _write_all(copy, chunk)
            stack.pop_all()
        self._file.close()
        self._file = copy

    def _changed(self, how: str) -> SametokenError:
        return SametokenError(
            f"{self._live} was {how} while the job ran, so the job has stopped. Run the command again"
        )

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ResourceError(
                f"{self._live} cannot be written ({error.strerror}). Its whole rows are kept."
                " Make room, and run the command again to resume"
            ) from None


class ParquetOutput(Output):
    """Records go to a journal beside it. The file itself appears whole, or not at all."""

    def __init__(self, path: Path) -> None:
        require_extra("Parquet", "parquet", "pyarrow")
        if path.is_dir():
            raise ArgumentError(f"{path} cannot be written (it is a folder)")
        super().__init__(_journal_of(path))
        self._target, self._is_redundant = path, False
        self.path = path if _has_contents(path) else self._live

    def begin(self, num_torn_bytes: int) -> None:
        if self.path == self._target and binary_format(self._target) != PARQUET:  # its records are JSON Lines
            with self._errors(), open(self._target, "rb") as records:
                self._file.truncate(0)
                while chunk := records.read(_CHUNK_BYTES):
                    _write_all(self._file, chunk)
            self._sync()
            self._target.unlink()
            self.path = self._live
        super().begin(num_torn_bytes)

    def write(self, record: dict[str, Any]) -> None:
        if self.path == self._target:
            raise ArgumentError(
                f"{self._target} lacks row {record['row']}. Choose another output, and pass this one as --reuse"
            )
        super().write(record)

    def finish(self, fields: Mapping[str, Any], source: Path | None) -> None:
        super().finish(fields, source)
        if self.path != self._target:
            if _has_contents(self._target):
                raise ArgumentError(f"{self._target} appeared while the job ran. Move it, and run the command again")
            with self._errors():
                parquet.write(self._target, self._live, fields, source)
        self._is_redundant = True

    def close(self) -> None:
        is_ours = self._live.exists() and os.path.samestat(os.fstat(self._file.fileno()), self._live.stat())
        if is_ours and (self._is_redundant or not _has_contents(self._live)):
            remove_locked(self._file, self._live)
        super().close()

    def _empty(self) -> None:
        super()._empty()
        self._target.unlink(missing_ok=True)
        self.path = self._live


def _journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.journal")


def _has_contents(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _open_locked(path: Path) -> io.FileIO:
    try:
        file = io.FileIO(path, "a+" if path.is_file() or not path.exists() else "a")
    except OSError as error:
        raise ArgumentError(f"{path} cannot be written ({error.strerror})") from None
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and not try_lock(file):
        file.close()
        raise ArgumentError(f"another job is writing {path}")
    return file


def _write_all(file: io.FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def _digest_of(file: io.FileIO) -> Any:
    file.seek(0)
    return hashlib.file_digest(file, "sha256")
