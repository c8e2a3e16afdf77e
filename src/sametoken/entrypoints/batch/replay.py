"""Checks every record of a job from its output alone, and computes some of them again."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.manifest import Manifest
from ...runtime.text import TextEngine
from .chain import Chain, Finding, read_stored
from .origins import Case, Origin
from .proof import Sample
from .records import Provenance, has_completion, has_shape, is_intact
from .tasks import JobConfig, Task


class Replay:
    """Making one checks the chain of digests, which needs no model."""

    def __init__(self, path: Path) -> None:
        self._path, self._chain, self._origins = path, Chain(), list[Origin]()
        self.faults, self.num_completed, has_records = list[Finding](), 0, False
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
            raise ArgumentError(f"{path} does not say how it was made, since {old_jobs.NO_MANIFEST}")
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

    def run(self, engine: TextEngine, count: int, seed: int) -> list[Finding]:
        """Compute `count` of the rows that have a completion, each as likely as another. This may add to `faults`."""
        assert self._newest
        assert self._newest.manifest
        if not self._newest.is_another_release:
            engine.check(self._newest.manifest)
        sample, replayed = Sample[tuple[Origin, Case]](count, seed), list[Finding]()
        for each in self._cases(engine):
            sample.offer(each)
        self.num_completed = sample.num_offered
        for origin in dict.fromkeys(origin for origin, _ in sample.values):
            cases = [case for each, case in sample.values if each is origin]
            with origin.engine(engine) as own:
                replayed += map(Finding, (case.row for case in cases), origin.differences(cases, own))
        if replayed and all(each.difference for each in replayed):  # another release's manifest may still say why
            engine.check(self._newest.manifest)
        return sorted(replayed, key=lambda each: each.row)

    def _cases(self, engine: TextEngine) -> Iterator[tuple[Origin, Case]]:
        stamps = [*(each.stamp for each in self._origins[1:]), {}]
        known = {each.provenance.name: (each, after) for each, after in zip(self._origins, stamps, strict=True)}
        for record in (each.record for each in read_stored(self._path, checks_cells=False) if has_shape(each.record)):
            if not has_completion(record) or (name := Provenance.of(record).name) not in known:
                continue
            origin, following = known[name]
            stamp = record["sametoken"]
            if task := self._old_task(record, origin, following, engine) if origin.is_old else Task.read(stamp):
                if not origin.may_differ_today((case := Case.of(record, task)).task, engine):
                    yield origin, case
            elif origin.manifest and is_intact(record):  # without one, a record need not hold all of its row
                self.faults.append(Finding(record["row"], "its request was edited"))

    def _old_task(
        self, record: Mapping[str, Any], origin: Origin, following: Mapping[str, Any], engine: TextEngine
    ) -> Task | None:
        """For a record that does not hold its request. `following` is the first stamp of the next origin."""
        if "job" not in (header := old_jobs.header_of(origin.stamp, following)):
            return None
        try:
            flags, has_parameters = JobConfig(**header["job"]), header["has_parameters"]
        except (ArgumentError, AttributeError, KeyError, TypeError) as error:
            raise ArgumentError(f"the job's flags in {self._path} were edited or damaged ({error})") from None
        tasks = origin.tasks(flags, record["row"], old_jobs.row_of(record), has_parameters, engine)
        return tasks.get(str(record["sametoken"]["request"]))
