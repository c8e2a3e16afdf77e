"""A job from start to end."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...utils.progress import progress_bar
from ..engines.text import TextEngine
from .answers import Item, failure
from .records import EarlierResults, Output, Provenance
from .rows import Row, Table
from .tasks import JobConfig, digest

Runner = Callable[[Iterator[Item], int], Generator[dict[str, Any], None, None]]
"""From items, and how many there are, to their records in order."""


class Summary(NamedTuple):
    num_rows: int
    num_resumed: int
    num_reused: int
    num_errors: int


class Job:
    """Making one reads the input through, which needs no model."""

    def __init__(self, path: Path, name: str, form: str | None, config: JobConfig) -> None:
        self._path, self._name, self._config = path, name, config
        self._table, self._num_reused = Table(path, name, form, config.columns), 0
        self._state = self._file_state()
        self._has_parameters = self._table.form == "jsonl"
        contents, self._num_rows = hashlib.sha256(bytes(self._has_parameters)), 0
        for row in self._table:  # of what the rows say, so that saving the file another way keeps the job
            fields = [(name.strip().casefold(), value) for name, value in row.fields.items()]
            contents.update(json.dumps([fields, config.labels(row.fields, self._has_parameters), row.error]).encode())
            self._num_rows += 1
        if not self._num_rows:
            raise ArgumentError(f"{name} has no rows")
        self._input_digest = contents.hexdigest()[:16]

    def run(self, engine: TextEngine, output: Output, reuse: Path | None, runner: Runner) -> Summary:
        has_template = engine.text.has_chat_template
        if self._config.system is not None and (self._config.raw or not has_template):
            raise ArgumentError("--system needs the model's chat template")
        provenance = Provenance(self._input_digest, digest(dataclasses.asdict(self._config))[:16], engine.fingerprint)
        output.resume(provenance)
        num_resumed, num_left = output.num_rows, self._num_rows - output.num_rows
        with contextlib.ExitStack() as stack:
            earlier = (
                stack.enter_context(contextlib.closing(EarlierResults(reuse, provenance.fingerprint)))
                if reuse
                else None
            )
            advance = stack.enter_context(progress_bar(self._num_rows, "Rows", num_resumed))
            rows = ((number, row) for number, row in enumerate(self._table, 1) if number > num_resumed)
            items = (self._item(number, row, provenance, has_template, earlier) for number, row in rows)
            for record in stack.enter_context(contextlib.closing(runner(items, num_left))) if num_left else ():
                output.write(record)
                advance(1)
        self._check_unchanged()
        output.sync()
        return Summary(output.num_rows, num_resumed, self._num_reused, output.num_errors)

    def _item(
        self, number: int, row: Row, provenance: Provenance, has_template: bool, earlier: EarlierResults | None
    ) -> Item:
        self._check_unchanged()
        labels = {"row": number, **self._config.labels(row.fields, self._has_parameters)}
        try:
            if row.error:
                raise ArgumentError(row.error)
            task = self._config.task(number, row.fields, has_parameters=self._has_parameters, has_template=has_template)
        except ArgumentError as error:
            return Item(provenance.on(None) | labels | failure(row.line, error), row.line, None)
        record = provenance.on(key := task.key()) | labels
        if result := earlier and earlier.get(key):
            self._num_reused += 1
            return Item(record | result, row.line, None)
        return Item(record, row.line, task)

    def _file_state(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._file_state() != self._state:
            raise ArgumentError(f"{self._name} changed while the job ran")
