"""What the tuner chose for each type of weights, kept with the code cache."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....errors import ResourceError
from ....kernels import code_cache
from ...matrices.matrix import Multiplier
from .candidates import RANGES, SPLITS, Schedule, Split, schedules

_PREFIX = "plan_"
# No choice stays for good. One that was measured among other work stays only briefly.
_QUIET_SECONDS, _NOISY_SECONDS = 30 * 24 * 3600, 3600
_MAX_WAIT_SECONDS = 30  # for another process, which may have been suspended


class Plan(NamedTuple):
    schedules: tuple[Schedule, ...]  # for each of RANGES
    split: Split
    measured_at: float = 0.0
    was_quiet: bool = False
    is_preferred: bool = False  # to the plain packing, for one that holds the same weights

    @property
    def is_current(self) -> bool:
        return 0 <= time.time() - self.measured_at < (_QUIET_SECONDS if self.was_quiet else _NOISY_SECONDS)


class _Key(NamedTuple):
    type_name: str
    num_methods: int  # one process may be refused an instruction that another has
    num_threads: int

    @classmethod
    def of(cls, multiplier: Multiplier, num_threads: int) -> "_Key":
        return cls(multiplier.type_name, len(multiplier.methods), num_threads)

    @property
    def file_name(self) -> str:
        return _PREFIX + "_".join(map(str, self))


_plans: dict[_Key, Plan] = {}
settled: set[tuple[str, int]] = set()
"""The types, each with a number of threads, whose plans this process keeps however old they grow."""


def plan_for(multiplier: Multiplier, num_threads: int) -> Plan:
    """The latest that was measured, or else the first candidates."""
    key = _Key.of(multiplier, num_threads)
    if key not in _plans:
        _plans[key] = _read(key) or Plan(tuple(schedules(multiplier, each)[0] for each in RANGES), SPLITS[0])
    return _plans[key]


def keep(multiplier: Multiplier, num_threads: int, plan: Plan) -> None:
    key, folder = _Key.of(multiplier, num_threads), code_cache.folder()
    _plans[key] = plan
    if os.access(folder, os.W_OK) or not folder.exists():
        code_cache.write(key.file_name, json.dumps(plan).encode())


def can_keep(multiplier: Multiplier, num_threads: int) -> bool:
    """It tries with the present plan, as one that has just expired."""
    plan = plan_for(multiplier, num_threads)._replace(measured_at=time.time() - _QUIET_SECONDS)
    keep(multiplier, num_threads, plan)
    return _read(_Key.of(multiplier, num_threads)) == plan


@contextlib.contextmanager
def turn_to_measure() -> Iterator[bool]:
    """Waits for any other engine that is measuring, and reads what it found. Yields whether the turn came."""
    import filelock  # it is slow to import, and most starts measure nothing

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(code_cache.folder() / "tuning.lock", _MAX_WAIT_SECONDS))
        except (OSError, NotImplementedError):
            has_turn = False
        else:
            has_turn = True
        _plans.update({key: plan for key in list(_plans) if (plan := _read(key))})
        yield has_turn


def stored() -> dict[str, Plan]:
    """Those that this process uses and that are in the code cache, by their type's name."""
    return {key.type_name: plan for key, plan in _plans.items() if _read(key) == plan}


def forget_all() -> None:
    _plans.clear()
    settled.clear()
    for path in code_cache.folder().glob(f"{_PREFIX}*"):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise ResourceError(
                f"cannot replace {path} ({error.strerror}). Set SAMETOKEN_CACHE_DIR to a writable folder"
            ) from None


def table_of(multiplier: Multiplier, chosen: tuple[Schedule, ...]) -> NDArray[np.int64]:
    """As `kernels.walk.run_schedule` reads it."""
    rows = []
    for max_rows, (number, *rest) in zip(RANGES, chosen, strict=True):
        method = multiplier.methods[number]
        unpacker = (method.unpacker.address() if method.unpacker else 0, method.unpacker_multiplies)
        rows.append([max_rows, method.kernel.address(), *unpacker, *rest])
    return np.array(rows, np.int64)


def _read(key: _Key) -> Plan | None:
    if not (text := code_cache.read(key.file_name)):
        return None
    chosen, split, *rest = json.loads(text)
    return Plan(tuple(Schedule(*each) for each in chosen), Split(*split), *rest)
