"""What the tuner chose for each type of weights, kept with the code cache."""

import json
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import code_cache
from ..matrix import Multiplier
from .candidates import RANGES, SPLITS, Schedule, Split, schedules

_PREFIX = "plan_"
# No choice stays for good. One that was measured among other work stays only briefly.
_QUIET_SECONDS, _NOISY_SECONDS = 30 * 24 * 3600, 3600


class Plan(NamedTuple):
    schedules: tuple[Schedule, ...]  # for each of RANGES
    split: Split
    measured_at: float = 0.0
    was_quiet: bool = False
    is_preferred: bool = False  # to the plain packing, for one that holds the same weights

    @property
    def is_current(self) -> bool:
        return 0 <= time.time() - self.measured_at < (_QUIET_SECONDS if self.was_quiet else _NOISY_SECONDS)


_plans: dict[str, Plan] = {}


def plan_for(multiplier: Multiplier, num_threads: int) -> Plan:
    """The latest that was measured, or else the first candidates."""
    name = _name(multiplier, num_threads)
    if name not in _plans:
        _plans[name] = _read(name) or Plan(tuple(schedules(multiplier, each)[0] for each in RANGES), SPLITS[0])
    return _plans[name]


def keep(multiplier: Multiplier, num_threads: int, plan: Plan) -> bool:
    """Returns whether later processes will find it."""
    name = _name(multiplier, num_threads)
    _plans[name] = plan
    code_cache.write(name, json.dumps(plan).encode())
    return _read(name) is not None


def forget_all() -> None:
    _plans.clear()
    for path in code_cache.folder().glob(f"{_PREFIX}*"):
        path.unlink(missing_ok=True)


def table_of(multiplier: Multiplier, chosen: tuple[Schedule, ...]) -> NDArray[np.int64]:
    """As `kernels.walk.run_schedule` reads it."""
    rows = []
    for max_rows, (number, *rest) in zip(RANGES, chosen, strict=True):
        method = multiplier.methods[number]
        rows.append([max_rows, method.kernel.address(), method.unpacker.address() if method.unpacker else 0, *rest])
    return np.array(rows, np.int64)


def _name(multiplier: Multiplier, num_threads: int) -> str:
    """One process may be refused a method that another has."""
    return f"{_PREFIX}{multiplier.type_name}_{len(multiplier.methods)}_methods_{num_threads}_threads"


def _read(name: str) -> Plan | None:
    if not (stored := code_cache.read(name)):
        return None
    chosen, split, *rest = json.loads(stored)
    return Plan(tuple(Schedule(*each) for each in chosen), Split(*split), *rest)
