"""Another release's fingerprint cannot be computed, so its records prove their model by being computed again."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from ...runtime.manifest import Manifest
from ...runtime.text import TextEngine
from .origins import Case, Origin
from .records import choices_of

T = TypeVar("T")

_NUM_PROOFS, _BATCH_CASES = 8, 512
_NUMERIC_SETTINGS = ("quantize", "kv_dtype", "max_model_len")


class Sample(Generic[T]):
    """Keeps up to `count` of the values that it is offered, each as likely as another."""

    def __init__(self, count: int = _NUM_PROOFS, seed: int = 0) -> None:
        self.values, self.num_offered, self._count, self._draw = list[T](), 0, count, random.Random(seed)

    def offer(self, value: T) -> None:
        self.num_offered += 1
        if len(self.values) < self._count:
            self.values.append(value)
        elif (place := self._draw.randrange(self.num_offered)) < self._count:
            self.values[place] = value


def proof_failure(origin: Origin, engine: TextEngine, cases: Callable[[], Iterable[Case]]) -> str | None:
    """Why an origin's records are not this model's work, or None if they are. Each call of `cases` reads them anew.

    A few rows' log-probabilities identify a model. Text does not, and an OpenAI line's record may hold no more.
    Records that cannot be repeated have only their manifest to show.
    """
    with_logprobs, text_only, doubtful = Sample[Case](), Sample[Case](), Sample[Case]()
    for case in cases():
        if origin.may_differ_today(case.task, engine):
            doubtful.offer(case)
        elif any(choice.get("logprobs") for choice in choices_of(case.task.result)):
            with_logprobs.offer(case)
        else:
            text_only.offer(case)
    manifest, now = origin.manifest, engine.manifest.settings
    for name in _NUMERIC_SETTINGS:
        if manifest and manifest.settings.get(name, now[name]) != now[name]:
            return f"{name} was {manifest.settings[name]}, and is {now[name]}"
    with origin.engine(engine) as own:
        if manifest and origin.unrepeatable_cause:
            return _other_files(manifest, own)
        if with_logprobs.values:
            return next(_differences(origin, with_logprobs.values, own), None)
        if text_only.values:
            is_vouched_for = manifest and not any(own.compare(manifest))
            every = (case for case in cases() if not origin.may_differ_today(case.task, engine))
            return next(_differences(origin, text_only.values if is_vouched_for else every, own), None)
        # A corrected fault may have touched each of the rest, so one that is the same is enough.
        differences = list(_differences(origin, doubtful.values, own))
        return differences[0] if differences and len(differences) == len(doubtful.values) else None


def _other_files(manifest: Manifest, engine: TextEngine) -> str | None:
    if manifest.commit and engine.manifest.commit and manifest.commit != engine.manifest.commit:
        return f"the commit was {manifest.commit}, and is {engine.manifest.commit}"
    return f"it differs in: {parts}" if (parts := engine.compare(manifest)[0]) else None


def _differences(origin: Origin, cases: Iterable[Case], engine: TextEngine) -> Iterator[str]:
    rest = iter(cases)
    while batch := list(itertools.islice(rest, _BATCH_CASES)):
        found = zip(batch, list(origin.differences(batch, engine)), strict=True)
        yield from (f"in row {case.row}, {difference}" for case, difference in found if difference)
