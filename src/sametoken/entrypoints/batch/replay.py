"""Checks every record of a job from its output alone, and computes some of them again."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import ArgumentError
from ...runtime.manifest import Manifest
from ...runtime.text import TextEngine
from .origins import Case, Origin
from .proof import Sample
from .records import Chain, Fault, Provenance, has_completion, has_shape, is_intact, read_stored
from .tasks import JobConfig


class Replayed(NamedTuple):
    row: int
    difference: str | None


class _Rules(NamedTuple):
    """What turns a record back into its task."""

    origin: Origin
    flags: JobConfig
    has_parameters: bool


class Replay:
    """Making one checks the chain of digests, which needs no model."""

    def __init__(self, path: Path) -> None:
        self._path, self._chain, self._origins = path, Chain(), list[Origin]()
        self.faults, self.num_completed, has_records = list[Fault](), 0, False
        self.num_without_digests = 0
        for stored in read_stored(path):
            self.faults += filter(None, [self._chain.check(stored)])
            has_records |= bool(stored.record)
            if is_intact(stored.record):
                origin = Origin.of(stored.record, self._origins[-1] if self._origins else None)
                self.num_without_digests += origin.is_old
                self._origins += [] if origin in self._origins[-1:] else [origin]
        self.faults += filter(None, [self._chain.check_end()])
        if not has_records:
            raise ArgumentError(f"{path} holds no records of a job")
        described = [each for each in self._origins if each.manifest]
        if not described and not self.faults:
            raise ArgumentError(
                f"{path} does not say how it was made, since it is from the first release of sametoken."
                " Run its job again into a new file with --reuse, and replay that"
            )
        self._newest = described[-1] if described else None

    @property
    def num_rows(self) -> int:
        return self._chain.num_rows

    @property
    def last_digest(self) -> str | None:
        """It stands for the whole output. None if the output has no digests."""
        return None if not self._origins or self._origins[-1].is_old else self._chain.last_digest

    @property
    def manifest(self) -> Manifest | None:
        """That of the model to load. None if the record that held it is among the faults."""
        return self._newest.manifest if self._newest else None

    def run(self, engine: TextEngine, count: int, seed: int) -> list[Replayed]:
        """Compute `count` of the rows that have a completion, each as likely as another. This may add to `faults`."""
        assert self._newest
        assert self._newest.manifest
        if not self._newest.is_another_release:
            self._newest.manifest.check(engine.manifest)
        sample, replayed = Sample[tuple[Origin, Case]](count, seed), list[Replayed]()
        for each in self._cases(engine):
            sample.offer(each)
        self.num_completed = sample.num_offered
        for origin in dict.fromkeys(origin for origin, _ in sample.values):
            cases = [case for each, case in sample.values if each is origin]
            with origin.engine(engine) as own:
                replayed += map(Replayed, (case.record["row"] for case in cases), origin.differences(cases, own))
        if replayed and all(each.difference for each in replayed):  # another release's manifest may still say why
            self._newest.manifest.check(engine.manifest)
        return sorted(replayed, key=lambda each: each.row)

    def _cases(self, engine: TextEngine) -> Iterator[tuple[Origin, Case]]:
        known = {repr(rules.origin.provenance): rules for rules in self._rules()}
        for record in (each.record for each in read_stored(self._path, checks_cells=False) if has_shape(each.record)):
            if not has_completion(record) or not (rules := known.get(repr(Provenance.of(record)))):
                continue
            origin, stamp = rules.origin, record["sametoken"]
            fields = record.get("columns", {}) | stamp.get("fields", {})
            task = origin.task(rules.flags, record["row"], fields, rules.has_parameters, engine)
            if task and stamp.get("request") in origin.keys(task):
                if not origin.may_differ_today(case := Case(record, task), engine):
                    yield origin, case
            elif origin.manifest and is_intact(record):  # without one, the row's own parameters were not stored
                self.faults.append(Fault(record["row"], "its request was edited"))

    def _rules(self) -> Iterator[_Rules]:
        for origin, following in zip(self._origins, [*self._origins[1:], None], strict=True):
            header, name = (origin.stamp, "job") if origin.manifest else (following and following.stamp, "earlier_job")
            if header and name in header:
                with _damage(self._path):
                    yield _Rules(origin, JobConfig(**header[name]), header["has_parameters"])


@contextlib.contextmanager
def _damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, AttributeError, KeyError, TypeError) as error:
        raise ArgumentError(f"the job's flags in {path} were edited or damaged ({error})") from None
