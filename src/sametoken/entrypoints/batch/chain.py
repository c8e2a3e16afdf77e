"""Reads an output's records, and follows their digests. Each covers the one before it, and the first the input's."""

import contextlib
import json
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations.jobs import is_old
from . import parquet
from .formats import PARQUET, binary_format
from .records import VERSION, Provenance, is_intact
from .tasks import digest


class Stored(NamedTuple):
    """A line of an output that is not blank, or a row of a Parquet one."""

    number: int
    line: bytes
    record: dict[str, Any]  # empty if the line is no record
    has_edited_cells: bool = False  # whether Parquet's other columns disagree with the record


class Finding(NamedTuple):
    row: int
    difference: str | None  # None for a row that was computed again and is the same


class Chain:
    """Follows an output's records in order, to check them or to add to them."""

    def __init__(self) -> None:
        self.num_rows = 0
        """The highest row number so far."""
        self.last_digest: str | None = None
        self.provenance: Provenance | None = None
        """That of the last intact record."""
        self._is_broken = False  # whether the record before was at fault, so that the next cannot follow it

    def sealed(self, record: dict[str, Any]) -> dict[str, Any]:
        """The next record, with its digests."""
        stamp = record["sametoken"]
        record = record | {"sametoken": stamp | {"previous": self.last_digest or stamp["input"]}}
        record["sametoken"]["digest"] = self.last_digest = digest(record)
        self.num_rows += 1
        return record

    def check(self, stored: Stored) -> Finding | None:
        """Take the next line, and say what is wrong with it."""
        fault = self._fault(stored)
        self._is_broken = fault is not None
        return fault

    def check_end(self) -> Finding | None:
        total = self.provenance and self.provenance.rows
        if not total or self.num_rows >= total:
            return None
        return Finding(
            self.num_rows + 1, f"{_missing(self.num_rows + 1, total)}: the job is not finished, or lost its end"
        )

    def _fault(self, stored: Stored) -> Finding | None:
        record, expected = stored.record, self.num_rows + 1
        if not record:
            return Finding(expected, f"line {stored.number} is not a record")
        if not is_intact(record):
            self.num_rows += record.get("row") != self.num_rows
            return Finding(self.num_rows, "it was edited")
        row, stamp, before, previous = record["row"], record["sametoken"], self.provenance, self.last_digest
        self.num_rows, self.provenance = max(self.num_rows, row), Provenance.of(record)
        # The digest that an old record lacks is computed, so that the first to have one vouches for all.
        self.last_digest = digest([previous, record]) if is_old(record) else stamp["digest"]
        if row != expected:
            return Finding(
                min(row, expected), _missing(expected, row - 1) if row > expected else "it is doubled or moved"
            )
        if stored.has_edited_cells:
            return Finding(row, "its columns were edited")
        if is_old(record):
            is_linked = before in (None, self.provenance)
        else:
            is_linked = stamp.get("previous") == (previous or stamp.get("input"))
        return (
            None
            if is_linked or self._is_broken
            else Finding(row, "the rows before it were edited, or are another job's")
        )


def read_stored(path: Path, *, checks_cells: bool = True) -> Generator[Stored, None, None]:
    """Yields each record of an output in either format, and each line that should have been one."""
    try:
        if path.is_file() and binary_format(path) == PARQUET:
            for number, (line, cells) in enumerate(parquet.read_output(path, checks_cells), 1):
                record = _parsed(path, line)
                is_edited = checks_cells and is_intact(record) and not parquet.shows(cells, record)
                yield Stored(number, line, record, is_edited)
        else:
            with open(path, "rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip() or not line.endswith(b"\n"):
                        yield Stored(number, line, _parsed(path, line))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read ({error.strerror})") from None


def _parsed(path: Path, line: bytes) -> dict[str, Any]:
    record = None
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line, object_pairs_hook=_without_repeats)
    if not isinstance(record, dict) or not isinstance(record.get("sametoken"), dict):
        return {}
    if type(version := record["sametoken"].get("version")) is int and version > VERSION:
        raise ArgumentError(f"{path} has the format version {version}, and this sametoken reads up to {VERSION}")
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Readers differ in which of a repeated key's values they take, so no digest could vouch for it."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _missing(first: int, last: int) -> str:
    return "it is missing" if first == last else f"rows {first} to {last} are missing"
