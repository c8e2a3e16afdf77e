"""A job's records. Each holds a digest of itself and of the one before it, and the first follows the input's digest."""

import contextlib
import json
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from . import parquet
from .formats import PARQUET, binary_format
from .tasks import digest

VERSION = 2
LABELS = ("sametoken", "row", "id", "custom_id", "columns")
"""The fields that come from the job and the row. The others are the result."""


class Provenance(NamedTuple):
    """What every record says of its job."""

    input: str
    rows: int | None  # of the input. Format 1 does not say
    settings: str
    fingerprint: str

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Provenance":
        return cls(*map(record["sametoken"].get, cls._fields))

    def on(self, request_key: str | None) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict(), "request": request_key}


class Stored(NamedTuple):
    """A line of an output that is not blank, or a row of a Parquet one."""

    number: int
    line: bytes
    record: dict[str, Any]  # empty if the line is no record
    has_edited_cells: bool = False  # whether Parquet's other columns disagree with the record


class Fault(NamedTuple):
    row: int
    difference: str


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

    def check(self, stored: Stored) -> Fault | None:
        """Take the next line, and say what is wrong with it."""
        fault = self._fault(stored)
        self._is_broken = fault is not None
        return fault

    def check_end(self) -> Fault | None:
        total = self.provenance and self.provenance.rows
        if not total or self.num_rows >= total:
            return None
        return Fault(
            self.num_rows + 1, f"{_missing(self.num_rows + 1, total)}: the job is not finished, or lost its end"
        )

    def _fault(self, stored: Stored) -> Fault | None:
        record, expected = stored.record, self.num_rows + 1
        if not record:
            return Fault(expected, f"line {stored.number} is not a record")
        if not is_intact(record):
            self.num_rows += record.get("row") != self.num_rows
            return Fault(self.num_rows, "it was edited")
        row, stamp, before, previous = record["row"], record["sametoken"], self.provenance, self.last_digest
        self.num_rows, self.provenance = max(self.num_rows, row), Provenance.of(record)
        # The digest that a record of format 1 lacks is computed, so that the first of format 2 vouches for all.
        self.last_digest = digest([previous, record]) if is_old(record) else stamp["digest"]
        if row != expected:
            return Fault(
                min(row, expected), _missing(expected, row - 1) if row > expected else "it is doubled or moved"
            )
        if stored.has_edited_cells:
            return Fault(row, "its columns were edited")
        if is_old(record):
            is_linked = before in (None, self.provenance)
        else:
            is_linked = stamp.get("previous") == (previous or stamp.get("input"))
        return (
            None if is_linked or self._is_broken else Fault(row, "the rows before it were edited, or are another job's")
        )


def is_old(record: Mapping[str, Any]) -> bool:
    return bool(record["sametoken"].get("version") == old_jobs.FORMAT)


def has_shape(record: Mapping[str, Any]) -> bool:
    """Whether it has the fields of a record, so that it can be read even if it was edited."""
    if (
        not record
        or type(record.get("row")) is not int
        or "error" not in record
        or "request" not in record["sametoken"]
    ):
        return False
    try:
        parts = [record.get("columns", {}), record["sametoken"].get("fields", {}), record["error"] or {}]
        parts += [each.get("message", each) for each in choices_of(record)] if has_completion(record) else []
        return all(isinstance(each, dict) for each in parts) and (
            not has_completion(record) or num_generated(record) >= 0
        )
    except (AttributeError, KeyError, TypeError):
        return False


def is_intact(record: Mapping[str, Any]) -> bool:
    """Whether it is as its job wrote it, as far as it can tell alone."""
    if not has_shape(record):
        return False
    stamp = dict(record["sametoken"])
    stored = stamp.pop("digest", None)
    return bool(stored == (None if is_old(record) else digest({**record, "sametoken": stamp})))


def has_completion(record: Mapping[str, Any]) -> bool:
    return "token_ids" in record or bool(record.get("response"))


def choices_of(record: Mapping[str, Any]) -> list[Any]:
    """The completions of a record that has any."""
    return list(record["response"]["body"]["choices"] if record.get("response") else record.get("choices", [record]))


def num_generated(record: Mapping[str, Any]) -> int:
    """The tokens of all its completions."""
    count: int = (record["response"]["body"] if record.get("response") else record)["usage"]["completion_tokens"]
    return count


def result_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """All but the labels, as a file would hold it."""
    result: dict[str, Any] = json.loads(json.dumps({name: record[name] for name in record if name not in LABELS}))
    return result


def with_openai_ids(record: dict[str, Any]) -> dict[str, Any]:
    """Those that an OpenAI line's record has. They are digests, so they repeat."""
    if "custom_id" not in record:
        return record
    key = digest([record["row"], record["custom_id"], record["sametoken"]["request"]])
    response = record.get("response") and record["response"] | {"request_id": f"req_{key}"}
    return record | {"id": f"batch_req_{key}", "response": response}


def read_stored(path: Path, *, checks_cells: bool = True) -> Generator[Stored, None, None]:
    """Yields each record of an output in either format, and each line that should have been one."""
    try:
        if path.is_file() and binary_format(path) == PARQUET:
            for number, (line, cells) in enumerate(parquet.read_output(path, checks_cells), 1):
                record = _parsed(path, line)
                is_edited = checks_cells and is_intact(record) and not parquet.shows(cells, record, is_old(record))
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
