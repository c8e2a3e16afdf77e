"""Parquet, through pyarrow. It cannot be appended to, so a job keeps a journal and converts that at its end."""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from ...utils.extras import require_extra

RECORD_COLUMN = "sametoken"
"""Each row's whole record as JSON, for resuming and for `--reuse`."""

_BATCH_ROWS = 1024
_LABELS = ("row", "id", "custom_id")
_NESTED_RESULTS = ("top_logprobs", "choices", "response")  # their keys vary, so they stay JSON
_OUTPUTS = ("text", "reasoning_content", "tool_calls", "finish_reason", "token_ids", "logprobs")
_RESULTS = (*_OUTPUTS, *_NESTED_RESULTS, "seed", "usage", "error")
_SCHEMA_TYPES = {"string": "string", "integer": "int64", "number": "float64", "boolean": "bool"}

_Key = tuple[str, str]  # "input", "output" for a schema's field, or "" for the job's own; and the name


def read_rows(path: Path, name: str, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    """With values that JSON can hold."""
    with _opened(path, name) as file:
        names = file.schema_arrow.names
        if repeated := [each for each in names if names.count(each) > 1]:
            raise ArgumentError(f"{name} has {names.count(repeated[0])} columns called {repeated[0]!r}")
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield {column: _plain(value) for column, value in row.items()}


def read_records(path: Path) -> Iterator[bytes]:
    """The journal that an output was made from."""
    for row in read_rows(path, str(path), [RECORD_COLUMN]):
        yield f"{row.get(RECORD_COLUMN)}\n".encode()


def write(path: Path, journal: Path, fields: Mapping[str, Any], source: Path | None) -> None:
    """`fields` are the schemas' properties. If the input is Parquet, `source`, its columns keep their types."""
    import pyarrow.parquet

    def batches() -> Iterator[list[dict[_Key, Any]]]:
        with open(journal, "rb") as lines:
            while batch := [_cells(line, fields, source is None) for line in itertools.islice(lines, _BATCH_ROWS)]:
                yield batch

    declared = {
        name: _SCHEMA_TYPES.get(str(each.get("type"))) for name, each in fields.items() if isinstance(each, dict)
    }
    types = {("output", name): pyarrow.type_for_alias(declared.get(name) or "null") for name in fields}
    types["", "error"] = pyarrow.string()
    for _ in range(2):  # a later batch may widen a type to one that an earlier batch does not fit
        for batch in batches():
            for key in dict.fromkeys(key for row in batch for key in row):
                types[key] = _widened(types.get(key, pyarrow.null()), [row.get(key) for row in batch])
    unfinished, writer = journal.with_name(f"{journal.name}.tmp"), None
    with contextlib.ExitStack() as stack:
        stack.callback(unfinished.unlink, missing_ok=True)
        file = stack.enter_context(open(unfinished, "wb"))
        inputs = stack.enter_context(contextlib.closing(_even_batches(source))) if source else None
        for batch in batches():
            arrays = {key: _array([row.get(key) for row in batch], kind) for key, kind in types.items()}
            if inputs:
                given = next(inputs)
                arrays = {key: each for key, each in arrays.items() if key != ("", "id")}
                arrays |= {("input", name): given[name] for name in given.column_names}
            table = pyarrow.table(_named(arrays))
            writer = writer or stack.enter_context(
                pyarrow.parquet.ParquetWriter(file, table.schema, compression="zstd")
            )
            writer.write_table(table)
        assert writer
        writer.close()
        file.flush()
        os.fsync(file.fileno())
        file.close()
        unfinished.replace(path)


@contextlib.contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    require_extra("Parquet", "parquet", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield file
    except ArgumentError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise ArgumentError(f"{name} cannot be read as Parquet: {error}") from None


def _even_batches(path: Path) -> Any:
    """pyarrow's own may end early, at the end of a row group."""
    import pyarrow

    with _opened(path, str(path)) as file:
        held = file.schema_arrow.empty_table()
        for batch in file.iter_batches(_BATCH_ROWS):
            held = pyarrow.concat_tables([held, pyarrow.Table.from_batches([batch])])
            if len(held) >= _BATCH_ROWS:
                yield held.slice(0, _BATCH_ROWS)
                held = held.slice(_BATCH_ROWS)
        yield held


def _plain(value: Any) -> Any:
    """A struct has a null for each key that only other rows have, and pandas has NaN for a null."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int) else str(value)


def _cells(line: bytes, fields: Mapping[str, Any], with_inputs: bool) -> dict[_Key, Any]:
    record = json.loads(line)
    cells = {("", name): record[name] for name in (*_LABELS, *_RESULTS) if name in record}
    cells |= {("", name): json.dumps(record[name]) for name in _NESTED_RESULTS if record.get(name)}
    cells |= {("", "error"): record["error"] and record["error"]["message"], ("", RECORD_COLUMN): line[:-1].decode()}
    cells |= {("input", name): value for name, value in record.get("columns", {}).items() if with_inputs}
    choice = record["response"]["body"]["choices"][0] if record.get("response") else record
    text = choice.get("text") or choice.get("message", {}).get("content") or ""
    with contextlib.suppress(ValueError, RecursionError):
        if fields and not record["error"] and isinstance(answer := json.loads(text), dict):
            cells |= {("output", name): answer.get(name) for name in fields}
    return cells


def _widened(kind: Any, values: list[Any]) -> Any:
    """A type that also holds these values, or None if only text does."""
    import pyarrow

    if kind is None:
        return None
    try:
        schemas = [pyarrow.schema([("", each)]) for each in (kind, pyarrow.array(values).type)]
        kind = pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
        pyarrow.array(values, kind)
    except (pyarrow.ArrowException, OverflowError, ValueError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty struct


def _array(values: Iterable[Any], kind: Any) -> Any:
    import pyarrow

    if kind is not None:
        return pyarrow.array(values, kind)
    texts = (each if each is None or isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values)
    return pyarrow.array([text and text.encode(errors="backslashreplace") for text in texts], pyarrow.string())


def _named(arrays: Mapping[_Key, Any]) -> dict[str, Any]:
    """Labels, inputs, the schema's fields, then results. A name that is taken gets `input_` or `output_` before it."""
    own = {name: arrays["", name] for name in (*_LABELS, *_RESULTS, RECORD_COLUMN) if ("", name) in arrays}
    named = {name: own[name] for name in _LABELS if name in own}
    for part in ("input", "output"):
        for name in (name for kind, name in arrays if kind == part):
            column = name.encode(errors="backslashreplace").decode()
            while column in named or column in (*_RESULTS, RECORD_COLUMN):
                column = f"{part}_{column}"
            named[column] = arrays[part, name]
    return named | own
