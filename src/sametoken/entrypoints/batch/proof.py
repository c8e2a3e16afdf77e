"""Another release's fingerprint cannot be computed, so its records prove their model by being computed again."""

import itertools
import pickle
import random
import tempfile
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar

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


class Proof:
    """A few rows' log-probabilities identify a model. Text does not, and an OpenAI line's record may hold no more."""

    def __init__(self, origin: Origin, engine: TextEngine) -> None:
        self._origin, self._engine = origin, engine
        self._with_bits, self._text_only, self._doubtful = Sample[Case](), Sample[Case](), Sample[Case]()

    def __enter__(self) -> Self:
        self._all_text_only = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._all_text_only.close()

    def offer(self, case: Case) -> None:
        if self._origin.may_differ_today(case.task, self._engine):
            self._doubtful.offer(case)
        elif any(choice.get("logprobs") for choice in choices_of(case.task.result)):
            self._with_bits.offer(case)
        else:
            self._text_only.offer(case)
            pickle.dump(case, self._all_text_only)

    def failure(self) -> str | None:
        """Why the records are not this model's work. None if they are."""
        manifest, now = self._origin.manifest, self._engine.manifest.settings
        for name in _NUMERIC_SETTINGS:
            if manifest and manifest.settings.get(name, now[name]) != now[name]:
                return f"{name} was {manifest.settings[name]}, and is {now[name]}"
        with self._origin.engine(self._engine) as engine:
            if self._with_bits.values:
                return next(self._differences(self._with_bits.values, engine), None)
            if self._text_only.values:
                is_vouched_for = manifest and not any(engine.compare(manifest))
                return next(self._differences(self._text_only.values if is_vouched_for else self._all(), engine), None)
            # A corrected fault may have touched each of the rest, so one that is the same is enough.
            differences = list(self._differences(self._doubtful.values, engine))
            return differences[0] if differences and len(differences) == len(self._doubtful.values) else None

    def _all(self) -> Iterator[Case]:
        self._all_text_only.seek(0)
        return (pickle.load(self._all_text_only) for _ in range(self._text_only.num_offered))

    def _differences(self, cases: Iterable[Case], engine: TextEngine) -> Iterator[str]:
        rest = iter(cases)
        while batch := list(itertools.islice(rest, _BATCH_CASES)):
            found = zip(batch, list(self._origin.differences(batch, engine)), strict=True)
            yield from (f"in row {case.row}, {difference}" for case, difference in found if difference)
