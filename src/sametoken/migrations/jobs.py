"""Job outputs of format 1, which sametoken 0.1 wrote.

Its first release stored neither a manifest nor the job's flags. Its second stored both in the first record. Neither
stored a digest of a record, or its request, which is made again from the row and the flags.

The helpers at the end repeat some of `batch/`, because they must stay as they were when those change.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

OPENING = b'{"sametoken": {"version": 1, '
"""How each line starts."""
NO_MANIFEST = (
    "it is from the first release of sametoken. Run its job again into a new file with --reuse, and replay that"
)
"""Why an output does not say how it was made."""
MAY_BE_FROM_GPU = (
    "If the first release made it on a GPU, its rows are sound, but no device gives those results any more, so the job"
    " cannot go on in this file"
)
"""For records without a manifest that do not come out the same today. They do not name their device."""
SETTINGS_WITHOUT_MANIFEST = {
    "tokenizer_mode": "transformers",
    "allow_special_tokens": True,
    "verbatim_chat": True,
    "generation_config": False,
}
"""The engine's settings that reproduce a record of the first release."""

_MAX_TOKENS = 256
_FLAG_DEFAULTS = {  # in the order in which a job stored them. It left out a flag that was at its default
    "max_tokens": None,
    "temperature": None,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "n": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "stop": None,
    "ignore_eos": False,
    "top_logprobs": 0,
    "json_schema": None,
    "regex": None,
    "choice": None,
    "grammar": None,
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": None,
    "forced_bos_token_id": None,
}
_ROW_PARAMETERS = {  # at the top of a JSON row, with a template too
    *("max_tokens", "max_completion_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "n", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "stop", "stop_token_ids"),
    *("ignore_eos", "top_logprobs", "logprobs_mode", "json_schema", "response_format", "tools", "tool_choice"),
    *("parallel_tool_calls", "chat_template_kwargs", "continue_final_message"),
}
_SHAPES = ("json_schema", "regex", "choice", "grammar", "structured_outputs")
_PARSED_FIELDS = ("text", "reasoning_content", "tool_calls", "finish_reason")
_CORRECTIONS = (list[str](), ["text"], ["cut off"], ["text", "cut off"])  # the second release added these to its digest
_FENCE = re.compile(r"\s*(`{3,}|~{3,})[\w-]*\s*")
_PANDAS_DURATION = re.compile(r"-?\d+ days \+?\d\d:\d\d:\d\d(\.\d+)?")


class MisreadError(Exception):
    """0.1's reader took something else for a row, so the output cannot go on."""


def is_old(record: Mapping[str, Any]) -> bool:
    return bool(record["sametoken"].get("version") == 1)


def lacks_digest(record: Mapping[str, Any]) -> bool:
    """Whether it was written without one. A record that has one and claims this format was edited."""
    return is_old(record) and "digest" not in record["sametoken"]


def header_after(stamp: Mapping[str, Any], flags: Mapping[str, Any], has_parameters: bool) -> dict[str, Any]:
    """What the first record of today's format must hold for the old ones before it, whose first has this stamp."""
    return {} if "manifest" in stamp else {"earlier": {"job": flags, "has_parameters": has_parameters}}


def header_of(stamp: Mapping[str, Any], stamps: Iterable[Mapping[str, Any]]) -> Mapping[str, Any]:
    """The `job` and `has_parameters` of old records, from their first stamp or another of the output, if one says."""
    return stamp if "manifest" in stamp else next((each["earlier"] for each in stamps if "earlier" in each), {})


def row_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Its row, as far as the record holds it. The first release left out the row's own parameters."""
    return {**record.get("columns", {}), **record["sametoken"].get("fields", {})}


def stored_flags(job: Mapping[str, Any]) -> dict[str, Any]:
    """A job's flags as format 1 would have held them. Those that it did not have come last."""
    given = job["parameters"]
    known = {name: given[name] for name, default in _FLAG_DEFAULTS.items() if given.get(name, default) != default}
    return {**job, "parameters": known | {name: given[name] for name in given if name not in _FLAG_DEFAULTS}}


def matching_flags(settings_digest: Any, job: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any] | None:
    """The flags that have this digest, if today's command line gave them in 0.1.

    `typed` has `system`, `template` and `stop` as they stand on the command line. 0.1 took these literally.
    """
    texts = {name: typed.get(name) for name in ("system", "template")}
    literal = {**job, **texts, "parameters": job["parameters"] | {"stop": typed.get("stop") or None}}
    for flags in (stored_flags(literal), stored_flags(job)):
        for corrections in _CORRECTIONS:
            if _digest(flags | ({"corrections": corrections} if corrections else {}))[:16] == settings_digest:
                return flags
    return None


def upgrade_row(
    fields: Mapping[str, Any], flags: Mapping[str, Any], used: Sequence[str], has_parameters: bool
) -> dict[str, Any]:
    """A JSON row that asks today for what this row asked in 0.1. `used` are the columns of its prompt."""
    if has_parameters and _is_openai(fields):
        return dict(fields)
    named = {_folded(name): value for name, value in fields.items() if value is not None}
    own = named if has_parameters else {}
    row = {name: named[name] for name in used if name in named}
    row |= {"messages": own["messages"]} if "messages" in own else {}
    if not isinstance(nested := own.get("params", {}), dict):
        return row | {"params": nested}
    given = {name: own[name] for name in own if name in _ROW_PARAMETERS and name not in used} | nested
    given = {name: value for name, value in given.items() if value is not None}
    has_limit = "max_tokens" in flags["parameters"] or "max_completion_tokens" in given
    return row | {"params": given if has_limit else {"max_tokens": _MAX_TOKENS} | given}


def request_keys(path: str, is_openai: bool, body: Mapping[str, Any]) -> tuple[str, str]:
    """The two digests that a request may have had. The second is for one whose text spells a control token."""
    decisive = {name: value for name, value in body.items() if name != "seed" or body.get("temperature") != 0}
    key = _digest([path, is_openai, sorted(decisive.items())])
    return key, _digest([key, "text"])


def input_digest(table: Any, used: Sequence[str], has_parameters: bool) -> str | None:
    """The digest that format 1 stored for a `Table`, or None if 0.1 may have read the file in another way."""
    if (lines := table.plain_lines()) is None or (has_parameters and not all(map(_is_strict_json, lines))):
        return None
    contents = hashlib.sha256(bytes(has_parameters))
    for row in table:
        if row.error:
            return None
        pairs = [(_folded(name), value) for name, value in row.fields.items()]
        contents.update(json.dumps([pairs, _labels(row.fields, used, has_parameters), None]).encode())
    return contents.hexdigest()[:16]


def _is_strict_json(line: str) -> bool:
    """0.1 failed a line with a comment, a last comma or NaN."""
    try:
        json.dumps(json.loads(line), allow_nan=False)
    except (ValueError, RecursionError):
        return False
    return True


def may_differ_today(
    body: Mapping[str, Any],
    choice: Mapping[str, Any],
    breaks_schema: Callable[[str], Any],
    *,
    has_other_markup: bool,
    drops_first_space: bool,
) -> bool:
    """Whether the first release had a fault in this completion that no setting brings back.

    The keywords are false but for a chat: its thinking is not in `<think>`, and its tokenizer starts text with a space.
    """
    reply = choice.get("message", choice)
    text, is_whole = reply.get("content", reply.get("text")) or "", choice.get("finish_reason") != "length"
    return bool(
        has_other_markup
        or body.get("tools")
        or body.get("continue_final_message")
        or (body.get("stop") and reply.get("reasoning_content"))
        or (drops_first_space and text.startswith(" "))
        or (is_whole and breaks_schema(text))
    )


def drop_parsed_text(result: dict[str, Any]) -> None:
    """Leave only the tokens of a result to compare, if it has them. The first release split a reply in other ways."""
    for completion in [result, *result.get("choices", ())] if "token_ids" in result else ():
        for name in _PARSED_FIELDS:
            completion.pop(name, None)


def has_doubled_mark(reply: Mapping[str, Any], marks: tuple[str, ...]) -> bool:
    """Whether a reply's answer starts with a second mark for the end of its thought, which 0.1 left there."""
    message = reply.get("message", reply)
    return str(message.get("text", message.get("content"))).startswith(marks)


def drop_reparsed_replies(stored: dict[str, Any], computed: dict[str, Any], marks: tuple[str, ...]) -> None:
    """Leave a reply out of a comparison if it has a call or a doubled mark. 0.1 read only well-formed replies.

    The tokens, their log-probabilities and their number stay.
    """
    replies = ([each, *((each.get("response") or each).get("choices") or ())] for each in (stored, computed))
    for pair in zip(*replies, strict=False):
        if any(each.get("message", each).get("tool_calls") or has_doubled_mark(each, marks) for each in pair):
            for reply, name in itertools.product(pair, ("message", *_PARSED_FIELDS)):
                reply.pop(name, None)


def rows_as_read(
    records: Iterable[dict[str, Any]], rows: Iterable[Any], used: Sequence[str], has_parameters: bool
) -> Iterator[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Yields each record with the fields of today's `Row` in its place as 0.1 read them, or None if it is another's."""
    for record, row in zip(records, itertools.chain(rows, itertools.repeat(None)), strict=False):
        if row and _is_unread_row(record) and record["error"].get("line") == row.line:
            continue
        fields = _fields_as_read(record, row.fields, used, has_parameters) if row else None
        if fields is None and _is_misread(record, row.fields if row else {}):
            raise MisreadError(f"an earlier release misread row {record['row']} of the input")
        yield record, fields


def _fields_as_read(
    record: Mapping[str, Any], fields: Mapping[str, Any], used: Sequence[str], has_parameters: bool
) -> dict[str, Any] | None:
    """Today's row as 0.1 read it for this record, or None if the record is of another row.

    0.1 dropped the spaces at the start of a table's cell, and let pandas spell a duration if it was installed.
    """
    stored = {_folded(name): value for name, value in record.get("columns", {}).items()} | {"id": record.get("id")}

    def as_read(name: str, value: Any) -> Any:
        old = stored.get(_folded(name))
        is_text = isinstance(value, str) and isinstance(old, str)
        return old if is_text and (old == value.lstrip(" ") or _PANDAS_DURATION.fullmatch(str(old))) else value

    read = {name: as_read(name, value) for name, value in fields.items()}
    labels = _labels(read, used, has_parameters)
    return read if all(record.get(name) == labels[name] for name in labels.keys() - {"response"}) else None


def _is_unread_row(record: Mapping[str, Any]) -> bool:
    """Whether it stands for a line that could not be read at all."""
    return bool(record.get("error")) and record.get("columns") == {} and record.get("id") is None


def _is_misread(record: Mapping[str, Any], fields: Mapping[str, Any]) -> bool:
    """Whether a fault of 0.1's reader explains why this record is not of today's row in its place.

    It took a Markdown fence for a row, let a quote in a TSV file swallow rows, and accepted an undecodable header.
    """
    columns = record.get("columns", {})
    cells = [each for each in (record.get("id"), *columns.values()) if isinstance(each, str)]
    quoted = {each.lstrip(" ")[1:] for each in fields.values() if isinstance(each, str) and each.lstrip(" ")[:1] == '"'}
    swallowing = {re.split("[\t\n]", each)[0] for each in cells if "\n" in each}
    has_bad_header = bool(re.search("[\udc80-\udcff]", "".join(columns)))
    return _is_unread_row(record) or any(map(_FENCE.fullmatch, cells)) or bool(quoted & swallowing) or has_bad_header


def upgrade_error(record: Mapping[str, Any], flags: Mapping[str, Any]) -> Any:
    """A record's error, with a constrained output that was cut off marked as it is today.

    Format 1 failed such a row only if its constraint was a schema or a call. `flags` are the job's parameters.
    """
    error, own = (
        record["error"],
        {_folded(name): value for name, value in record["sametoken"].get("fields", {}).items()},
    )
    if not is_old(record):
        return error
    if error:
        return error | {"constrained": True} if error.get("code") == "cut_off" else error
    given = [each for each in (flags, own, own.get("params"), own.get("body")) if isinstance(each, dict)]
    choices = record["response"]["body"]["choices"] if record.get("response") else record.get("choices", [record])
    has_shape = any(each.get(name) for each in given for name in _SHAPES)
    if has_shape and any(each.get("finish_reason") == "length" for each in choices):
        return {
            "message": "the output was cut off by max_tokens or the context",
            "code": "cut_off",
            "constrained": True,
        }
    return None


def _labels(fields: Mapping[str, Any], used: Sequence[str], has_parameters: bool) -> dict[str, Any]:
    if has_parameters and _is_openai(fields):
        return {"custom_id": fields.get("custom_id"), "response": None}
    dropped = {"id"} | ((_ROW_PARAMETERS | {"params"}) - set(used) if has_parameters else set())
    kept = (name for name in fields if _folded(name) not in dropped)
    columns = {"prompt" if _folded(name) == "prompt" else name: fields[name] for name in kept}
    return {"id": next((fields[name] for name in fields if _folded(name) == "id"), None), "columns": columns}


def _is_openai(fields: Mapping[str, Any]) -> bool:
    return fields.keys() >= {"custom_id", "url", "body"}


def _folded(name: str) -> str:
    return name.strip().casefold()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
