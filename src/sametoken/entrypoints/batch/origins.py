"""Under which rules a record was made, and how to compute it again.

A job that another release began goes on under today's rules, so one output may have several origins.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.manifest import Manifest
from ...runtime.text import TextEngine
from ...sampling.schema_check import misfit
from ...text.thinking import THINK_TAGS
from ...version import __version__
from ..openai import CHAT
from .answers import Item, answer
from .records import LABELS, Provenance, choices_of, is_old, result_of, with_openai_ids
from .tasks import JobConfig, Task

_SWITCHES = ("tokenizer_mode", "allow_special_tokens", "verbatim_chat", "generation_config")  # need no new load


class Case(NamedTuple):
    """A stored record, and the task that should give it again."""

    record: dict[str, Any]
    task: Task


class Origin:
    """What a run of records has in common. The first of them holds the manifest and the flags, if any does."""

    def __init__(self, first: Mapping[str, Any]) -> None:
        self.stamp: Mapping[str, Any] = first["sametoken"]
        self.provenance, self.is_old = Provenance.of(first), is_old(first)
        self.manifest = Manifest.read(self.stamp["manifest"]) if "manifest" in self.stamp else None

    @classmethod
    def of(cls, record: Mapping[str, Any], before: "Origin | None") -> "Origin":
        """`before` is that of the record before it."""
        goes_on = before and "manifest" not in record["sametoken"] and before.provenance == Provenance.of(record)
        return before if before and goes_on else cls(record)

    @property
    def is_another_release(self) -> bool:
        return self.is_old or (self.manifest is not None and self.manifest.sametoken_version != __version__)

    def flags(self, config: JobConfig) -> JobConfig:
        """Today's flags as this release would have stored them."""
        return JobConfig(**old_jobs.stored_flags(dataclasses.asdict(config))) if self.is_old else config

    def task(
        self, flags: JobConfig, number: int, fields: Mapping[str, Any], has_parameters: bool, engine: TextEngine
    ) -> Task | None:
        """What a row meant under this origin's rules, or None if it was invalid."""
        if self.is_old:
            fields, has_parameters = old_jobs.upgrade_row(fields, vars(flags), flags.columns, has_parameters), True
        with contextlib.suppress(ArgumentError):
            return flags.task(number, fields, has_parameters=has_parameters, has_template=engine.text.has_chat_template)
        return None

    def keys(self, task: Task) -> Sequence[str]:
        """The digests that a record of this task may have as its `request`."""
        return old_jobs.request_keys(task.path, task.is_openai, task.body) if self.is_old else [task.key()]

    def engine(self, today: TextEngine) -> contextlib.AbstractContextManager[TextEngine]:
        """An engine on the same weights, with the settings that reproduce these records."""
        settings = self.manifest.settings if self.manifest else old_jobs.SETTINGS_WITHOUT_MANIFEST
        changes = {name: settings[name] for name in _SWITCHES if name in settings}
        is_same = all(getattr(today.config, name) == value for name, value in changes.items())
        return contextlib.nullcontext(today) if is_same else today.variant(**changes)

    def may_differ_today(self, case: Case, engine: TextEngine) -> bool:
        """Whether the first release, which stored no manifest, had a fault here that no setting brings back."""
        if self.manifest or not self.is_old:
            return False
        task, is_chat = case.task, case.task.path == CHAT and engine.text.has_chat_template
        if is_chat and (task.body.get("tools") or engine.text.dialect().markup != THINK_TAGS):
            return True
        for choice in choices_of(case.record):
            reply = choice.get("message", choice)
            text, is_whole = reply.get("content", reply.get("text")) or "", choice.get("finish_reason") != "length"
            if (
                task.body.get("continue_final_message")
                or (task.body.get("stop") and reply.get("reasoning_content"))
                or (is_chat and text.startswith(" ") and not engine.text.tokenizer.is_byte_level)
                or (task.schema is not None and is_whole and misfit(text, task.schema))
            ):
                return True
        return False

    def differences(self, cases: Sequence[Case], engine: TextEngine) -> Iterator[str | None]:
        """Compute each case again on this origin's engine, and yield its first difference."""
        items = [Item(_labels(record), (record.get("error") or {}).get("line", 0), task) for record, task in cases]
        with contextlib.closing(answer(engine, items)) as answers:
            for case, computed in zip(cases, answers, strict=True):
                yield _first_difference(self._compared(case.record), self._compared(with_openai_ids(computed)), "")

    def _compared(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Another release has other ids, another fingerprint, and its own view of which rows have failed."""
        result = result_of(record)
        if self.is_old and not self.manifest:  # the first release split a reply's text in other ways
            for choice in choices_of(result) if "token_ids" in result else ():
                for name in ("text", "reasoning_content", "tool_calls", "finish_reason"):
                    choice.pop(name, None)
                    result.pop(name, None)
        if self.is_another_release:
            result.pop("error", None)
            if isinstance(response := result.get("response"), dict) and isinstance(response.get("body"), dict):
                result["response"] = {name: response["body"].get(name) for name in ("choices", "usage", "seed")}
        return result


def _labels(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in LABELS if name in record}


def _first_difference(stored: Any, computed: Any, path: str) -> str | None:
    if stored == computed:
        return None
    if isinstance(stored, dict) and isinstance(computed, dict):
        keys = sorted(stored | computed, key=lambda key: key != "token_ids")
        inner = (_first_difference(stored.get(key), computed.get(key), f"{path}.{key}".lstrip(".")) for key in keys)
    elif isinstance(stored, list) and isinstance(computed, list):
        pairs = enumerate(zip(stored, computed, strict=False))
        inner = (_first_difference(*pair, f"{path}[{index}]") for index, pair in pairs)
    else:
        return f"{path} is {stored!r:.60} in the file and {computed!r:.60} here"
    return next(
        filter(None, inner), f"{path or 'the record'} has {len(stored)} entries in the file and {len(computed)} here"
    )
