"""Under which rules a record was made, and how to compute it again.

A job that another release began goes on under today's rules, so one output may have several origins.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.manifest import Manifest
from ...runtime.text import TextEngine
from ...sampling.schema_check import validation_error
from ...text.thinking import ENDS_OF_THOUGHTS, THINK_TAGS
from ...version import __version__
from ..protocols.endpoints import CHAT
from .answers import Item, answer
from .records import PROBABILITIES, Provenance, choices_of, result_of
from .tasks import JobConfig, Task

_SWITCHES = ("tokenizer_mode", "allow_special_tokens", "verbatim_chat", "generation_config")  # need no new load
_COMPUTED_FIELDS = ("choices", "output", "usage", "seed")  # of an OpenAI response


class Case(NamedTuple):
    """A row's number, and its request with the result that was stored for it."""

    row: int
    task: Task

    @classmethod
    def of(cls, record: Mapping[str, Any], task: Task) -> "Case":
        fingerprint, result = Provenance.of(record).fingerprint, result_of(record)
        return cls(record["row"], dataclasses.replace(task, fingerprint=fingerprint, result=result))


class Origin:
    """What a run of records has in common. The first of them holds the manifest and the flags, if any does."""

    def __init__(self, first: Mapping[str, Any]) -> None:
        self.stamp: Mapping[str, Any] = first["sametoken"]
        self.provenance, self.is_old = Provenance.of(first), old_jobs.is_old(first)
        self.manifest = Manifest.read(self.stamp["manifest"]) if "manifest" in self.stamp else None
        self.unrepeatable_cause = self.manifest.unrepeatable_cause if self.manifest else None
        self._predates_manifests = self.is_old and not self.manifest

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

    def tasks(
        self, flags: JobConfig, number: int, fields: Mapping[str, Any], has_parameters: bool, engine: TextEngine
    ) -> dict[str, Task]:
        """What a row meant under this origin's rules, if it was valid, by each digest that its record may have."""
        make = functools.partial(flags.task, number, has_template=engine.text.has_chat_template)
        with contextlib.suppress(ArgumentError):
            if not self.is_old:
                return {(task := make(fields, has_parameters=has_parameters)).key(): task}
            row = old_jobs.upgrade_row(fields, vars(flags), flags.columns, has_parameters)
            task = make(row, has_parameters=True, keeps_last_reply=True)
            keys = old_jobs.request_keys(task.endpoint, task.is_openai, task.body | {"seed": task.seed})
            return dict.fromkeys(keys, task)
        return {}

    def engine(self, today: TextEngine) -> contextlib.AbstractContextManager[TextEngine]:
        """An engine on the same weights, with the settings that reproduce these records and no pages from disk."""
        settings = self.manifest.settings if self.manifest else old_jobs.SETTINGS_WITHOUT_MANIFEST
        changes = {name: settings[name] for name in _SWITCHES if name in settings}
        is_same = all(getattr(today.config, name) == value for name, value in changes.items())
        return contextlib.nullcontext(today) if is_same and not today.models.disk_store else today.variant(**changes)

    def may_differ_today(self, task: Task, engine: TextEngine) -> bool:
        """Whether a fault that no setting brings back may have touched its result. A manifest rules that out."""
        if not self._predates_manifests:
            return False
        is_chat = task.endpoint == CHAT and engine.text.has_chat_template
        return any(
            old_jobs.may_differ_today(
                task.body,
                choice,
                lambda text: task.schema is not None and validation_error(text, task.schema),
                has_other_markup=is_chat and engine.text.dialect().markup != THINK_TAGS,
                drops_first_space=is_chat and not engine.text.tokenizer.is_byte_level,
            )
            for choice in choices_of(task.result)
        )

    def differences(self, cases: Sequence[Case], engine: TextEngine) -> Iterator[str | None]:
        """Compute each case again on this origin's engine, and yield its first difference."""
        items = [Item({}, (task.result.get("error") or {}).get("line", 0), task) for _, task in cases]
        with contextlib.closing(answer(engine, items)) as answers:
            for case, computed in zip(cases, answers, strict=True):
                stored, today = self._compared(case.task.result), self._compared(computed)
                if self.is_old:
                    old_jobs.drop_reparsed_replies(stored, today, ENDS_OF_THOUGHTS)
                yield _first_difference(stored, today, "")

    def _compared(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Another release has other ids, another fingerprint, and its own view of which rows have failed."""
        result = result_of(record)
        if isinstance(response := result.get("response"), dict):
            response.pop("request_id", None)  # it comes from the row's labels
            if self.is_another_release and isinstance(response.get("body"), dict):
                result["response"] = {name: response["body"].get(name) for name in _COMPUTED_FIELDS}
        if self.is_another_release:
            result.pop("error", None)
        if self.is_old:
            result.pop(PROBABILITIES, None)
        if self._predates_manifests:
            old_jobs.drop_parsed_text(result)
        return result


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
