"""Finds the results in an earlier output that this job would give again."""

import contextlib
import dataclasses
import json
import logging
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...backends.sampling import SampledToken
from ...engine.output_processor import ReplyReader
from ...engine.request import EngineRequest
from ...engine.request_output import RequestOutput
from ...errors import ArgumentError
from ...inputs import SHAPES
from ...migrations import jobs as old_jobs
from ...runtime.text import TextEngine
from ...text.thinking import ENDS_OF_THOUGHTS
from ..protocols.openai.chat import call_json
from .answers import handler_for, response_fields
from .chain import read_stored
from .cut_off import is_constrained, lacks_its_end
from .job_input import Input
from .origins import Case, Origin
from .proof import proof_failure
from .records import PROBABILITIES, choices_of, has_completion, is_intact, num_generated, result_of
from .tasks import JobConfig, Task

_LIMITS = ("max_tokens", "max_completion_tokens")
_log = logging.getLogger("sametoken")


class _Release(NamedTuple):
    """Records of another release that have proved to be this model's."""

    origin: Origin
    flags: JobConfig
    engine: TextEngine  # closed or today's. It only turns a task into requests


class EarlierResults:
    """The index is on disk, so any size will do."""

    def __init__(self, path: Path, source: Input, engine: TextEngine) -> None:
        self._path, self._source, self._engine, self._fingerprint = path, source, engine, engine.fingerprint
        self._index = sqlite3.connect("")
        self._index.execute("create table records (origin, request, record, primary key (origin, request))")
        try:
            self._releases = [release for each in self._read() if (release := self._proved(each))]
        except sqlite3.Error as error:
            raise ArgumentError(f"{path} cannot be reused ({error})") from None

    def get(self, number: int, fields: Mapping[str, Any], task: Task) -> dict[str, Any] | None:
        """The result for a row, whose task today is `task`."""
        if record := self._find(self._fingerprint, task.key()):
            return result_of(record)
        for release in self._releases:
            if not (case := self._case(release.origin, release.flags, number, fields)):
                continue
            with contextlib.suppress(ArgumentError):
                handler = handler_for(self._engine, task)
                if _still_holds(release, case.task, task, handler.requests, self._engine):
                    result = dict(case.task.result)
                    if task.is_openai:
                        result["response"]["body"] |= response_fields(task, handler, self._fingerprint)
                    choices = set(handler.requests[0].params.choice or ())
                    if len(choices) == 1:
                        result[PROBABILITIES] = dict.fromkeys(choices, 1.0)
                    if not choices or PROBABILITIES in result:  # or they must still be computed
                        return result
        return None

    def close(self) -> None:
        self._index.close()

    def _read(self) -> list[Origin]:
        """Fill the index. Returns the origins that are other releases."""
        origin, others, num_records, num_edited = None, dict[str, Origin](), 0, 0
        for record in (each.record for each in read_stored(self._path, checks_cells=False) if each.record):
            num_records += 1
            if not is_intact(record):
                num_edited += 1
                continue
            origin = Origin.of(record, origin)
            origin = others.setdefault(origin.provenance.name, origin) if origin.is_another_release else origin
            if has_completion(record) and not record["error"]:
                name = origin.provenance.name if origin.is_another_release else origin.provenance.fingerprint
                values = (name, str(record["sametoken"].get("request")), json.dumps(record))
                self._index.execute("replace into records values (?, ?, ?)", values)
        if not num_records:
            raise ArgumentError(f"{self._path} holds no records of a job, so it cannot be reused")
        if num_edited:
            _log.warning("sametoken: %d edited records of %s are not reused", num_edited, self._path)
        return list(others.values())

    def _proved(self, origin: Origin) -> _Release | None:
        if cause := origin.unrepeatable_cause:
            _log.warning("sametoken: rows of %s are not reused, because %s", self._path, cause)
            return None
        flags = origin.flags(self._source.config)

        def cases() -> Iterator[Case]:
            rows = enumerate(self._source.table, 1)
            return filter(None, (self._case(origin, flags, number, row.fields) for number, row in rows))

        if failure := proof_failure(origin, self._engine, cases):
            _log.warning("sametoken: %s is not reused: it is another model's, or was edited (%s)", self._path, failure)
            return None
        with origin.engine(self._engine) as engine:
            return _Release(origin, flags, engine)

    def _case(self, origin: Origin, flags: JobConfig, number: int, fields: Mapping[str, Any]) -> Case | None:
        """The record that another release would have made for this row, if the output has it."""
        for key, task in origin.tasks(flags, number, fields, self._source.has_parameters, self._engine).items():
            if record := self._find(origin.provenance.name, key):
                return Case.of(record, task)
        return None

    def _find(self, origin: str, key: str) -> dict[str, Any] | None:
        found = self._index.execute("select record from records where origin = ? and request = ?", (origin, key))
        return json.loads(row[0]) if (row := found.fetchone()) else None


def _still_holds(release: _Release, earlier: Task, task: Task, now: list[EngineRequest], engine: TextEngine) -> bool:
    """Whether today's task asks the engine for just what the record's did, as far as that record went."""
    was, shapes = handler_for(release.engine, earlier).requests, [getattr(now[0].params, name) for name in SHAPES]
    if (
        _without_limits(earlier) != _without_limits(task)
        or list(map(_essence, was)) != list(map(_essence, now))
        or release.origin.may_differ_today(earlier, engine)
        or not all(map(_reads_alike, now, choices_of(earlier.result)))
        or engine.text.escaper().escape(shapes, "tool") != shapes  # it spells control tokens
    ):
        return False
    has_same_limit = was[0].params.max_tokens == now[0].params.max_tokens
    if any(choice.get("finish_reason") == "length" for choice in choices_of(earlier.result)):
        may_fail = is_constrained(now[0]) or task.body.get("tools") or lacks_its_end(task, now[0])
        return has_same_limit and not may_fail
    # A limit steers a beam search even where no hypothesis reaches it.
    return has_same_limit or (not now[0].beams and num_generated(earlier.result) < now[0].max_new_tokens)


def _reads_alike(request: EngineRequest, stored: Mapping[str, Any]) -> bool:
    """Whether today's parser finds the stored text and calls in a completion's tokens. Without those it cannot tell."""
    if not request.reply_format or not request.reply_format.functions:
        return not old_jobs.has_doubled_mark(stored, ENDS_OF_THOUGHTS)
    if "token_ids" not in stored or not (text := request.new_text()):
        return False
    for token_id in filter(request.is_in_text, stored["token_ids"]):
        text.add(token_id, may_stop=True)
    text.finish()
    output = RequestOutput(
        request=request,
        tokens=tuple(SampledToken(token_id, 0.0, {}) for token_id in stored["token_ids"]),
        text=text.take(),
        finish_reason="stop",
        stop_string=text.stop_string,
    )
    reply, message = ReplyReader(request).read(output), stored.get("message", stored)
    return (reply.content, reply.reasoning, list(map(call_json, reply.tool_calls))) == (
        message.get("text", message.get("content")) or "",
        message.get("reasoning_content") or "",
        message.get("tool_calls") or [],
    )


def _without_limits(task: Task) -> dict[str, Any]:
    return {name: value for name, value in task.body.items() if name not in _LIMITS}


def _essence(request: EngineRequest) -> tuple[Any, ...]:
    params = dataclasses.replace(request.params, max_tokens=None)
    return request.token_ids, request.prompt_token_ids, params, request.stop_token_ids
