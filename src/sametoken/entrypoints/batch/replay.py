"""Checks every record of a job from its output alone, and computes some of them again."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import ArgumentError
from ...migrations import jobs as old_jobs
from ...runtime.text import TextEngine
from .chain import Chain, Finding, read_stored
from .origins import Case, Origin
from .proof import Sample
from .records import Provenance, has_completion, has_shape, is_intact
from .tasks import JobConfig, Task


class Replay:
    """Making one checks the chain of digests, which needs no model."""

    def __init__(self, path: Path) -> None:
        self._path, self._origins = path, dict[str, Origin]()
        self.faults, self.num_completed, self.num_without_digests = list[Finding](), 0, 0
        self.num_unrepeatable = 0
        self.unrepeatable_cause: str | None = None
        chain, origin, has_records = Chain(), None, False
        for stored in read_stored(path):
            self.faults += filter(None, [chain.check(stored)])
            has_records |= bool(stored.record)
            if is_intact(stored.record):
                origin = Origin.of(stored.record, origin)
                self._origins[origin.provenance.name] = origin
                self.num_without_digests += origin.is_old
                self.num_unrepeatable += bool(origin.unrepeatable_cause)
                self.unrepeatable_cause = self.unrepeatable_cause or origin.unrepeatable_cause
        self.faults += filter(None, [chain.check_end()])
        if not has_records:
            raise ArgumentError(f"{path} holds no records of a job")
        repeatable = (each for each in reversed(self._origins.values()) if not each.unrepeatable_cause)
        self._newest = next((each for each in repeatable if each.manifest), None)
        if not self._newest and not self.faults:
            if self.unrepeatable_cause:
                raise ArgumentError(
                    f"{path} cannot be replayed, because {self.unrepeatable_cause}. Its {chain.num_rows} records are in"
                    " order. For an output that replays on any device, run its job into a new file"
                )
            raise ArgumentError(f"{path} does not say how it was made, since {old_jobs.NO_MANIFEST}")
        self.num_rows = chain.num_rows
        self.trial_of = chain.num_input_rows if chain.is_trial else None
        """The input's number of rows, if `--limit` stopped the job before its end."""
        self.last_digest = chain.last_digest if self.num_without_digests < self.num_rows else None
        """It stands for the whole output. None if the output stores no digests."""
        self.manifest = self._newest.manifest if self._newest else None
        """That of the model to load. None if the record that held it is among the faults."""

    def run(self, engine: TextEngine, count: int, seed: int) -> list[Finding]:
        """Compute `count` of the rows that have a completion, each as likely as another. This may add to `faults`."""
        assert self._newest
        assert self.manifest
        if not self._newest.is_another_release:
            engine.check(self.manifest)
        sample, replayed = Sample[tuple[Origin, Case]](count, seed), list[Finding]()
        for each in self._cases(engine):
            sample.offer(each)
        self.num_completed = sample.num_offered
        for origin in dict.fromkeys(origin for origin, _ in sample.values):
            cases = [case for each, case in sample.values if each is origin]
            with origin.engine(engine) as own:
                replayed += map(Finding, (case.row for case in cases), origin.differences(cases, own))
        if replayed and all(each.difference for each in replayed):  # another release's manifest may still say why
            engine.check(self.manifest)
        return sorted(replayed, key=lambda each: each.row)

    def _cases(self, engine: TextEngine) -> Iterator[tuple[Origin, Case]]:
        for record in (each.record for each in read_stored(self._path, checks_cells=False) if has_shape(each.record)):
            origin = self._origins.get(Provenance.of(record).name)
            if not has_completion(record) or not origin or origin.unrepeatable_cause:
                continue
            if task := self._old_task(record, origin, engine) if origin.is_old else Task.read(record["sametoken"]):
                if not origin.may_differ_today((case := Case.of(record, task)).task, engine):
                    yield origin, case
            elif origin.manifest and is_intact(record):  # without one, a record need not hold all of its row
                self.faults.append(Finding(record["row"], "its request was edited"))

    def _old_task(self, record: Mapping[str, Any], origin: Origin, engine: TextEngine) -> Task | None:
        """For a record that does not hold its request."""
        if "job" not in (header := old_jobs.header_of(origin.stamp, (each.stamp for each in self._origins.values()))):
            return None
        try:
            flags, has_parameters = JobConfig(**header["job"]), header["has_parameters"]
        except (ArgumentError, AttributeError, KeyError, TypeError) as error:
            raise ArgumentError(f"the job's flags in {self._path} were edited or damaged ({error})") from None
        tasks = origin.tasks(flags, record["row"], old_jobs.row_of(record), has_parameters, engine)
        return tasks.get(str(record["sametoken"]["request"]))
