"""Checks that what an output already holds is the start of this job, and that nobody has changed it."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.text import TextEngine
from .job_input import Input
from .origins import Case, Origin
from .output import Output
from .proof import Proof
from .records import Provenance, has_completion
from .tasks import JobConfig, Task

_ADVICE = "Choose another output, and pass this one as --reuse to keep what still holds"
_DIFFERENCES = {"input": "another input", "settings": "other settings", "fingerprint": "another model fingerprint"}


class Resumed(NamedTuple):
    starts_origin: bool  # whether the next record is the first under today's rules
    num_earlier: int = 0  # the rows that another release made
    header: Mapping[str, Any] = {}  # what the next record must hold for them
    misread_row: int | None = None  # where that release took something else for a row. The output cannot go on then


def resume(output: Output, source: Input, provenance: Provenance, engine: TextEngine) -> Resumed:
    """Unless it finds a misread row, the output is ready for the next record when this returns."""
    origin, num_earlier, num_torn_bytes = None, 0, 0
    opening = json.dumps({"sametoken": provenance.stamp(None)}).encode().removesuffix(b"null}}")
    with contextlib.closing(output.stored()) as lines:
        for stored in lines:
            if not stored.record and not stored.line.endswith(b"\n") and (origin or _is_torn(stored.line, opening)):
                num_torn_bytes = len(stored.line)
                break
            if not stored.record and not origin:
                raise ArgumentError(f"{output.path} exists, and is not this job's output. Choose another output")
            if fault := output.chain.check(stored):
                raise ArgumentError(f"{output.path} is damaged at row {fault.row}: {fault.difference}. {_ADVICE}")
            origin = Origin.of(stored.record, origin)
            if origin.provenance != provenance and not origin.is_another_release:
                raise _other_job(output, origin, provenance, engine)
            num_earlier += origin.is_another_release
            output.count(stored.record)
    resumed = Resumed(starts_origin=not origin or origin.provenance != provenance, num_earlier=num_earlier)
    if origin and origin.is_old:
        resumed = _check_old(output, origin, source, engine, resumed)
    elif origin and resumed.starts_origin:
        _check_other_fingerprint(output, origin, provenance, engine)
    if not resumed.misread_row:
        output.begin(num_torn_bytes)
    return resumed


def _is_torn(line: bytes, opening: bytes) -> bool:
    """Whether a file's only line is the start of this job's first record. After a power cut, zeros may follow it."""
    start = line.rstrip(b"\0")
    return any(each.startswith(start[: len(each)]) for each in (opening, old_jobs.OPENING))


def _check_other_fingerprint(output: Output, origin: Origin, provenance: Provenance, engine: TextEngine) -> None:
    """For records of today's format that another release made."""
    if origin.provenance._replace(fingerprint=provenance.fingerprint) != provenance:
        raise _other_job(output, origin, provenance, engine)
    with Proof(origin, engine) as proof:
        for record in _records(output):
            task = Provenance.of(record) == origin.provenance and Task.read(record["sametoken"])
            if task and has_completion(record):
                proof.offer(Case.of(record, task))
        _check_proof(output, proof)


def _check_old(output: Output, origin: Origin, source: Input, engine: TextEngine, resumed: Resumed) -> Resumed:
    """For records that do not hold their requests. Each is held against the row that is in its place today."""
    stored_flags = old_jobs.matching_flags(origin.provenance.settings, dataclasses.asdict(source.config), source.typed)
    if not stored_flags:
        raise _refusal(output, _DIFFERENCES["settings"])
    flags, misread_row, has_parameters = JobConfig(**stored_flags), None, source.has_parameters
    with Proof(origin, engine) as proof:
        try:
            for record, fields in old_jobs.rows_as_read(_records(output), source.table, flags.columns, has_parameters):
                tasks = {} if fields is None else origin.tasks(flags, record["row"], fields, has_parameters, engine)
                if (task := tasks.get(str(record["sametoken"]["request"]))) and has_completion(record):
                    proof.offer(Case.of(record, task))
                elif fields is None or has_completion(record):
                    raise _refusal(output, "another input, or was edited", f"row {record['row']} is not the input's")
        except old_jobs.MisreadError as error:
            misread_row = error.row
        if old_jobs.input_digest(source.table, flags.columns, has_parameters) not in (None, origin.provenance.input):
            raise _refusal(output, _DIFFERENCES["input"])
        _check_proof(output, proof)
    header = old_jobs.header_after(origin.stamp, dataclasses.asdict(flags), has_parameters)
    return resumed._replace(header=header, misread_row=misread_row)


def _records(output: Output) -> Iterator[dict[str, Any]]:
    """Yields each complete record."""
    with contextlib.closing(output.stored()) as lines:
        yield from (stored.record for stored in itertools.islice(lines, output.chain.num_rows))


def _check_proof(output: Output, proof: Proof) -> None:
    if failure := proof.failure():
        raise _refusal(output, "another model, or was edited", failure)


def _other_job(output: Output, origin: Origin, provenance: Provenance, engine: TextEngine) -> ArgumentError:
    causes = (
        text for name, text in _DIFFERENCES.items() if getattr(origin.provenance, name) != getattr(provenance, name)
    )
    parts = engine.compare(origin.manifest)[0] if origin.manifest else ""
    return _refusal(output, " and ".join(causes), parts and f"it differs in: {parts}")


def _refusal(output: Output, cause: str, detail: str | None = None) -> ArgumentError:
    return ArgumentError(f"{output.path} was made with {cause}{f' ({detail})' if detail else ''}. {_ADVICE}")
