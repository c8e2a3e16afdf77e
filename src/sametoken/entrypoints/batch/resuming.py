"""Checks that what an output already holds is the start of this job, and that nobody has changed it."""

import contextlib
import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.text import TextEngine
from .chain import Stored
from .job_input import Input
from .origins import Case, Origin
from .proof import proof_failure
from .record_file import Output
from .records import Provenance, ends_trial, has_completion
from .tasks import JobConfig, Task

_ADVICE = "Choose another output, and pass this one as --reuse to keep what still holds"
_OTHER_MODEL = "another model, or was edited"
_DIFFERENCES = {"input": "another input", "settings": "other settings", "fingerprint": "another model fingerprint"}
_UNREPEATABLE = (
    "sametoken: the first %d rows of %s are kept, but cannot be replayed, because %s. Nor can they show that the"
    " weights are the same. The other rows get today's results. For those throughout, run the job into a new output"
)
_log = logging.getLogger("sametoken")


class Resumed(NamedTuple):
    header: dict[str, Any]  # what the next record must say of the whole job. Empty if one before it does
    num_earlier: int = 0  # the rows that another release made
    set_aside: Path | None = None  # where the records are now, if the output had to start again


def resume(output: Output, source: Input, provenance: Provenance, engine: TextEngine, limit: int | None) -> Resumed:
    """Check the records in an output, and make it ready for the next one."""
    origin, other_job, last, num_earlier, num_torn_bytes = None, None, None, 0, 0
    opening = json.dumps({"sametoken": provenance.stamp(None)}).encode().removesuffix(b"null}}")
    with contextlib.closing(output.stored()) as lines:
        for stored in lines:
            if not stored.record and not stored.line.endswith(b"\n") and (origin or _is_torn(stored.line, opening)):
                num_torn_bytes = len(stored.line)
                break
            if not stored.record and not origin:
                raise ArgumentError(f"{output.path} exists, and is not this job's output. Choose another output")
            if (fault := output.chain.check(stored)) and other_job:
                raise _other_job(output, other_job, provenance, engine)
            if fault:
                raise ArgumentError(f"{output.path} is damaged at row {fault.row}: {fault.difference}. {_ADVICE}")
            origin, last = Origin.of(stored.record, origin), stored
            if origin.provenance != provenance and not origin.is_another_release:
                other_job = other_job or origin
            num_earlier += origin.is_another_release
            output.count(stored.record)
    header = {"manifest": engine.manifest.model_dump(), "job": dataclasses.asdict(source.config)}
    output.trial_end = _trial_end(limit, last, source.num_rows)
    if other_job:
        if not output.chain.is_trial and output.chain.num_rows > (limit or 0):
            raise _other_job(output, other_job, provenance, engine)
        output.trial_end, kept = _trial_end(limit, None, source.num_rows), output.set_aside()
        _log.warning(
            "sametoken: the earlier trial was made with %s, and is now %s", _causes(other_job, provenance), kept
        )
        return Resumed(header, set_aside=kept)
    if origin and origin.is_old:
        try:
            header |= _check_old(output, origin, source, engine)
        except old_jobs.MisreadError as error:
            output.trial_end, kept = _trial_end(limit, None, source.num_rows), output.set_aside()
            _log.warning(
                "sametoken: %s. Its output is now %s, and the results in it that still hold are reused", error, kept
            )
            return Resumed(header, set_aside=kept)
    elif origin and origin.provenance != provenance:
        _check_other_fingerprint(output, origin, provenance, engine)
    elif origin:
        header = {}
    if origin and origin.unrepeatable_cause and output.chain.num_rows < source.num_rows:
        _log.warning(_UNREPEATABLE, output.chain.num_rows, output.path, origin.unrepeatable_cause)
    is_reopened = last and ends_trial(last.record) != (last.record["row"] == output.trial_end)
    output.begin(num_torn_bytes, last if is_reopened else None)
    return Resumed(header, num_earlier)


def _trial_end(limit: int | None, last: Stored | None, num_rows: int) -> int | None:
    """The row to stop after, unless it is the input's last. Rows that are done stay, however low the limit is."""
    if limit is None:
        return None
    # An old record cannot say that it ends a trial, so one more is needed.
    end = max(limit, last.record["row"] + old_jobs.is_old(last.record) if last else 0)
    return end if end < num_rows else None


def _is_torn(line: bytes, opening: bytes) -> bool:
    """Whether a file's only line is the start of this job's first record. After a power cut, zeros may follow it."""
    start = line.rstrip(b"\0")
    return any(each.startswith(start[: len(each)]) for each in (opening, old_jobs.OPENING))


def _check_other_fingerprint(output: Output, origin: Origin, provenance: Provenance, engine: TextEngine) -> None:
    """For records of today's format that another release made."""
    if origin.provenance._replace(fingerprint=provenance.fingerprint) != provenance:
        raise _other_job(output, origin, provenance, engine)

    def cases() -> Iterator[Case]:
        for record in _records(output):
            task = Provenance.of(record) == origin.provenance and Task.read(record["sametoken"])
            if task and has_completion(record):
                yield Case.of(record, task)

    if failure := proof_failure(origin, engine, cases):
        raise _refusal(output, _OTHER_MODEL, failure)


def _check_old(output: Output, origin: Origin, source: Input, engine: TextEngine) -> dict[str, Any]:
    """Compare records that hold no requests with today's rows. Returns what the next record must say of them."""
    stored_flags = old_jobs.matching_flags(origin.provenance.settings, dataclasses.asdict(source.config), source.typed)
    if not stored_flags:
        raise _refusal(output, _DIFFERENCES["settings"])
    flags, has_parameters, misread = JobConfig(**stored_flags), source.has_parameters, None

    def cases() -> Iterator[Case]:
        nonlocal misread
        try:
            for record, fields in old_jobs.rows_as_read(_records(output), source.table, flags.columns, has_parameters):
                tasks = {} if fields is None else origin.tasks(flags, record["row"], fields, has_parameters, engine)
                if (task := tasks.get(str(record["sametoken"]["request"]))) and has_completion(record):
                    yield Case.of(record, task)
                elif fields is None or has_completion(record):
                    raise _refusal(output, "another input, or was edited", f"row {record['row']} is not the input's")
        except old_jobs.MisreadError as error:
            misread = error  # the rows before it must still prove that the output is this job's

    failure = proof_failure(origin, engine, cases)
    if old_jobs.input_digest(source.table, flags.columns, has_parameters) not in (None, origin.provenance.input):
        raise _refusal(output, _DIFFERENCES["input"])
    if failure:
        if not origin.manifest:
            raise ArgumentError(f"{_refusal(output, _OTHER_MODEL, failure)}. {old_jobs.MAY_BE_FROM_GPU}")
        parts = "" if origin.unrepeatable_cause else engine.compare(origin.manifest)[0]
        raise _refusal(output, _OTHER_MODEL, f"{failure}; it differs in: {parts}" if parts else failure)
    if misread:
        raise misread
    return old_jobs.header_after(origin.stamp, dataclasses.asdict(flags), has_parameters)


def _records(output: Output) -> Iterator[dict[str, Any]]:
    """Yields each complete record."""
    with contextlib.closing(output.stored()) as lines:
        yield from (stored.record for stored in itertools.islice(lines, output.chain.num_rows))


def _other_job(output: Output, origin: Origin, provenance: Provenance, engine: TextEngine) -> ArgumentError:
    parts = engine.compare(origin.manifest)[0] if origin.manifest else ""
    return _refusal(output, _causes(origin, provenance), parts and f"it differs in: {parts}")


def _causes(origin: Origin, provenance: Provenance) -> str:
    return " and ".join(
        text for name, text in _DIFFERENCES.items() if getattr(origin.provenance, name) != getattr(provenance, name)
    )


def _refusal(output: Output, cause: str, detail: str | None = None) -> ArgumentError:
    return ArgumentError(f"{output.path} was made with {cause}{f' ({detail})' if detail else ''}. {_ADVICE}")
