"""Reads a job's input as people save it, one row at a time."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...text.lines import encoding_of
from ...utils.checks import describe
from ..openai.protocol import parse_json
from . import parquet
from .formats import PARQUET, binary_format

FORMATS = ("jsonl", "csv", "text", "parquet")
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv", ".txt": "text"}
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_HEADER_WITHIN = 20  # lines
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w-]*\s*")
_ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in --encoding cp1252"


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    error: str | None = None


class Table:
    """It can be read more than once. `needed` are the columns that prompts are built from, in lower case."""

    def __init__(
        self, path: Path, name: str, form: str | None, needed: Sequence[str], encoding: str | None, *, is_literal: bool
    ) -> None:
        """With `is_literal`, Markdown fences are rows and any header will do, as for the jobs of sametoken 0.1."""
        self._path, self._name, self._needed = path, name, needed
        self._encoding, self._is_literal, self._fences = encoding, is_literal, (0, 0)
        self.warnings: dict[str, None] = {}
        """Those of reading it so far."""
        if path.is_dir():
            raise ArgumentError(f"{name} cannot be read: it is a directory. Run a job for each file in it")
        if (found := binary_format(path)) == PARQUET or form == "parquet":
            self.form = "parquet"
            return
        if found:
            raise ArgumentError(f"{name} is {found}. A job reads JSON Lines, CSV, Parquet or text")
        csv.field_size_limit(1 << 26)
        head = list(itertools.islice(self._lines(), _HEADER_WITHIN))
        first = next((line.strip() for line in head if line.strip()), "")
        if self._is_fence(first):
            self._fences = self._outer_fences()
            head = list(itertools.islice(self._lines(), _HEADER_WITHIN))
            first = next((line.strip() for line in head if line.strip()), "")
        self.form = form or _BY_SUFFIX.get(Path(name).suffix.lower(), "jsonl" if first.startswith("{") else "text")
        if self.form == "jsonl" and (first.startswith("[") or first == "{"):
            raise ArgumentError(f"{name} is one JSON document. Save it as JSON Lines, with an object on each line")
        if self.form == "text" and not form and len(needed) > 1:
            raise ArgumentError(f"{name} is read as text, which has no columns. For CSV, add --format csv")
        if (
            self.form == "text"
            and not form
            and any(len(cells := _cells(first, each)) > 1 and needed[0] in cells for each in ",;\t")
        ):
            raise ArgumentError(f"{name} starts like a table. Say what it is with --format csv or --format text")
        self._header = self._find_header(head) if self.form == "csv" and first else (0, ",")
        self._is_in_fence = sum(map(self._is_fence, head[: self._header[0]])) % 2 == 1

    def __iter__(self) -> Iterator[Row]:
        if self.form == "parquet":
            yield from itertools.starmap(Row, enumerate(parquet.read_rows(self._path, self._name), 1))
            return
        for row in self._csv_rows() if self.form == "csv" else self._line_rows():
            if any(isinstance(value, str) and _UNDECODED.search(value) for value in row.fields.values()):
                self.warnings[f"some rows of {self._name} are not valid Unicode. {_ENCODING_ADVICE}"] = None
                row = Row(row.line, {}, "it is not valid Unicode. Save the file as UTF-8")
            yield row

    def _lines(self) -> Iterator[str]:
        try:
            with open(self._path, "rb") as file:
                encoding = self._encoding or encoding_of(file.read(4))
            with open(self._path, encoding=encoding, errors="surrogateescape") as lines:
                for number, line in enumerate(lines, 1):
                    if "\0" in line:
                        raise ArgumentError(
                            f"{self._name} holds NUL bytes. If it is text, save it as UTF-8 or give --encoding"
                        )
                    line = "\n" if number in self._fences else line
                    yield line.lstrip("\ufeff").removesuffix("\x1a")  # of joined files, and of old Windows tools
        except OSError as error:
            raise ArgumentError(f"{self._name} cannot be read ({error.strerror})") from None
        except UnicodeError as error:
            if self._encoding:
                raise ArgumentError(f"{self._name} is not in {self._encoding}: {error}") from None
            raise ArgumentError(f"{self._name} is not valid Unicode. {_ENCODING_ADVICE}") from None
        except LookupError:
            raise ArgumentError(f"--encoding {describe(self._encoding)} is no encoding of text") from None

    def _is_fence(self, line: str) -> bool:
        return not self._is_literal and bool(_FENCE.fullmatch(line))

    def _outer_fences(self) -> tuple[int, int]:
        """The numbers of the first and the last line, if they are a Markdown fence around all others."""
        filled = ((number, line) for number, line in enumerate(self._lines(), 1) if line.strip())
        (first, _), rest = next(filled), deque(filled, maxlen=1)
        return (first, rest[0][0]) if rest and self._is_fence(rest[0][1]) else (0, 0)

    def _line_rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            if self.form == "text" or _UNDECODED.search(line):
                yield Row(number, {self._needed[0]: line.removesuffix("\n")})
                continue
            try:
                fields = parse_json(line)
            except ArgumentError as error:
                yield Row(number, {}, re.sub(r"line 1 (column \d+) \(char \d+\)", r"\1", str(error)))
            else:
                is_object = isinstance(fields, dict)
                yield Row(number, fields) if is_object else Row(number, {}, f"{describe(fields)} is not an object")

    def _find_header(self, head: list[str]) -> tuple[int, str]:
        """The number of lines before it, and the delimiter. A title above it may happen to be a column's name."""
        found = [
            (index, delimiter if len(cells) > 1 else _NO_DELIMITER)
            for index, line in enumerate(head)
            for delimiter in _DELIMITERS
            if set(self._needed) <= set(cells := _cells(line, delimiter))
        ]
        if not found:
            self._check_decoded(next((line for line in head if line.strip()), ""))
            raise ArgumentError(
                f"{self._name} has no header with the column {' and '.join(map(repr, self._needed))} in its first"
                f" {_HEADER_WITHIN} lines. It starts {describe(''.join(head).strip())}."
                " Name other columns with --template"
            )
        first, wide = found[0], next((each for each in found if each[1] != _NO_DELIMITER), found[0])
        if first == wide or "".join(head[first[0] + 1 : wide[0]]).strip():
            return first
        header, *rows = (cells for cells in csv.reader(head[wide[0] :], delimiter=wide[1]) if "".join(cells).strip())
        fits = {len(cells) == len(header) for cells in rows}
        if len(fits) != 1:
            raise ArgumentError(f"the header of {self._name} may be line {first[0] + 1} or line {wide[0] + 1}. Fix one")
        return wide if all(fits) else first

    def _csv_rows(self) -> Iterator[Row]:
        num_before, delimiter = self._header
        names: list[str] = []
        for line, cells in _records(itertools.islice(self._lines(), num_before, None), num_before + 1, delimiter):
            if cells is None:
                yield Row(line, {}, "its quotes do not match")
            elif self._is_in_fence and len(cells) == 1 and self._is_fence(cells[0]):
                self._check_end(line)
                return
            elif not names:
                names = self._names(cells)
            elif any(map(str.strip, cells[len(names) :])):
                yield Row(
                    line, {}, f"it has more cells than the header. Put quotes around a cell that holds {delimiter!r}"
                )
            elif any(map(str.strip, cells)) and (len(names) == 1 or [cell.strip() for cell in cells] != names):
                pairs = enumerate(itertools.zip_longest(names, cells[: len(names)], fillvalue=""), 1)
                yield Row(line, {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell})

    def _check_end(self, fence_line: int) -> None:
        rest = [line for line in itertools.islice(self._lines(), fence_line, None) if line.strip()]
        if any(map(self._is_fence, rest)):
            raise ArgumentError(f"{self._name} has another fenced block after line {fence_line}. Keep one table")
        if rest:
            self.warnings[f"the text after the fence in line {fence_line} of {self._name} is not read"] = None

    def _check_decoded(self, header: str) -> None:
        if _UNDECODED.search(header) and not self._is_literal:
            raise ArgumentError(f"the header of {self._name} is not valid Unicode. {_ENCODING_ADVICE}")

    def _names(self, cells: Iterable[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        self._check_decoded("".join(names))
        for name, count in Counter(name.casefold() for name in names).items():
            if name and count > 1:
                raise ArgumentError(f"{self._name} has {count} columns called {name!r}")
        return names


def _records(lines: Iterator[str], number: int, delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each with its first line's number. A quote that is never closed spoils that line alone."""
    taken, given_back = list[str](), deque[str]()

    def take() -> Iterator[str]:
        while (line := given_back.popleft() if given_back else next(lines, None)) is not None:
            taken.append(line)
            yield line

    while True:
        taken.clear()
        try:
            cells = next(
                csv.reader(take(), delimiter=delimiter, strict=True, skipinitialspace=delimiter != _NO_DELIMITER), None
            )
        except csv.Error:
            given_back.extendleft(reversed(taken[1:]))
            # Where no cell needs quotes around it, people leave them as they are.
            is_literal = delimiter in ("\t", _NO_DELIMITER) and taken[0].count('"') % 2 == 0
            yield number, taken[0].removesuffix("\n").split(delimiter) if is_literal else None
            number += 1
            continue
        if cells is None:
            return
        yield number, cells
        number += len(taken)


def _cells(line: str, delimiter: str) -> list[str]:
    return [
        cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), ())
    ]
