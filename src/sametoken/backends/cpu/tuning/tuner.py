"""Decides when to measure, and turns trials into plans."""

import collections
import time
from collections.abc import Callable, Iterable

import numpy as np

from ....kernels.constants import GROUP, PANEL
from ....kernels.cpu import walk
from ....kernels.language.compiler import wait_until_compiled
from ....utils import machine
from ....utils.floats import BFLOAT16
from ....utils.progress import progress_bar
from ...matrices.matrix import Matrix
from ...matrices.twelve_bits import TwelveBitMatrix
from ...matrices.weights import FloatMatrix
from ..thread_pool import ThreadPool
from . import plans, race
from .candidates import RANGES, SPLITS, schedules
from .plans import Plan
from .trials import WIDE_PARTS, Trials, sample_bytes

MIN_BYTES = 16 << 20
"""Less of a type than this takes too little time to be worth measuring."""

_TWELVE_BITS = TwelveBitMatrix(np.empty((0, 0), np.uint32), np.empty(0, np.int32), 0)  # it stands for its type
_MAX_LOSS, _MIN_GAIN = 1.03, 0.95  # of another packing: the most time in any range, and with one row
_SPLIT_ROWS = ((1, 1), (8, 8), (64, RANGES[-1]))  # each with its range
_MIN_QUIET_SHARE = 0.9  # of the threads' time. They never sleep between trials, so any less went to other work
_BAR_DELAY_SECONDS = 0.2


def tune_for(matrices: Iterable[Matrix], pool: ThreadPool) -> None:
    """Measures each type that these have much of, unless it has a current plan."""
    by_type = collections.defaultdict(list)
    for matrix in matrices:
        by_type[matrix.multiplier().type_name].append(matrix)
    for name, same in by_type.items():
        if sum(each.data.nbytes for each in same) < MIN_BYTES and not pool.is_dry:
            continue
        if name in (BFLOAT16.name, _TWELVE_BITS.multiplier().type_name):
            bfloat16_packing(pool)
        else:
            _tune_if_due([same[0]], pool)


def bfloat16_packing(pool: ThreadPool) -> type[Matrix]:
    """Twelve bits, if they are faster with one row and no range of rows loses more than 3%."""
    _tune_if_due([FloatMatrix(np.ones((1, PANEL * GROUP), BFLOAT16), GROUP), _TWELVE_BITS], pool)
    is_undecided = not plans.plan_for(_TWELVE_BITS.multiplier(), pool.num_threads).is_current
    return TwelveBitMatrix if prefers_twelve_bits(pool) or (pool.is_dry and is_undecided) else FloatMatrix


def prefers_twelve_bits(pool: ThreadPool) -> bool:
    """By the latest measurement, however old."""
    return plans.plan_for(_TWELVE_BITS.multiplier(), pool.num_threads).is_preferred


def describe() -> str:
    """What has been measured for the models that this process has loaded."""
    stored = plans.stored()
    narrow, is_quiet = stored.pop(_TWELVE_BITS.multiplier().type_name, None), all(p.was_quiet for p in stored.values())
    if not stored:
        return (
            "Nothing was tuned. That takes a model of some size on the CPU, no more threads than CPUs, 1 GB free"
            " and a writable cache folder."
        )
    packing = f" bfloat16 is kept in {12 if narrow.is_preferred else 16} bits." if narrow else ""
    noise = "" if is_quiet else " Other work was running, so a start after an hour measures again."
    return f"Tuned for {', '.join(stored)}.{packing}{noise}"


def _tune_if_due(matrices: list[Matrix], pool: ThreadPool) -> None:
    """A process decides once for each type, so that an engine that is running never stops to measure.

    A result that could not be kept would be measured again at every start.
    """
    multipliers, num_threads = [matrix.multiplier() for matrix in matrices], pool.num_threads
    if (key := (multipliers[0].type_name, num_threads)) in plans.settled:
        return

    def is_due() -> bool:
        return not all(plans.plan_for(each, num_threads).is_current for each in multipliers)

    if is_due() and num_threads <= machine.num_cpus() and machine.available_bytes() >= 4 * sample_bytes(num_threads):
        for method in (method for each in multipliers for method in each.methods):
            for kernel in filter(None, (method.kernel, method.unpacker)):
                kernel.address()  # they are compiled together, and in a rehearsal ahead of time
        if not pool.is_dry:
            with plans.turn_to_measure() as has_turn:
                if has_turn and is_due() and plans.can_keep(multipliers[0], num_threads):
                    _tune(matrices, pool)
    if not pool.is_dry:
        plans.settled.add(key)


def _tune(matrices: list[Matrix], pool: ThreadPool) -> None:
    """One type, or the plain packing and another."""
    every = [Trials(matrix, pool) for matrix in matrices]
    walk.run_schedule.address()
    wait_until_compiled()
    total, start = len(every) * (len(RANGES) + 1), _clocks()
    with progress_bar(total, "Tuning kernels for this machine", delay=_BAR_DELAY_SECONDS) as advance:
        found = [_measure(trials, advance) for trials in every]
        if len(every) > 1:
            found[1] = found[1]._replace(is_preferred=_is_better(*zip(every, found, strict=True)))
    seconds, process_seconds, thread_seconds = _clocks() - start
    # The process's time alone would count the work of its other threads as the tuner's.
    is_quiet = bool(min(process_seconds / pool.num_threads, thread_seconds) >= _MIN_QUIET_SHARE * seconds)
    for trials, plan in zip(every, found, strict=True):
        measured = plan._replace(measured_at=time.time(), was_quiet=is_quiet)
        plans.keep(trials.multiplier, pool.num_threads, measured)


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time(), time.thread_time()])


def _measure(trials: Trials, advance: Callable[[float], None]) -> Plan:
    chosen = {}
    for num_rows in RANGES:
        candidates = schedules(trials.multiplier, num_rows)
        size = trials.size_for(num_rows, candidates[0])
        best = candidates[race.fastest([trials.of(size, each, WIDE_PARTS) for each in candidates])]
        # Some instructions have been checked only under emulation, so the winner must show its bits on this CPU.
        chosen[num_rows] = best if trials.agree(num_rows, best, candidates[0]) else candidates[0]
        advance(1)
    splits = [
        _in_all([trials.of(trials.layer(rows), chosen[most], split) for rows, most in _SPLIT_ROWS]) for split in SPLITS
    ]
    split = SPLITS[race.fastest(splits)]
    advance(1)
    return Plan(tuple(chosen.values()), split)


def _in_all(trials: list[race.Trial]) -> race.Trial:
    """Each counts the same, however long it is."""
    return lambda: float(np.prod([each() for each in trials]) ** (1 / len(trials)))


def _is_better(plain: tuple[Trials, Plan], other: tuple[Trials, Plan]) -> bool:
    for index, num_rows in enumerate(RANGES):
        size = plain[0].size_for(num_rows, plain[1].schedules[index])
        trial, plain_trial = [trials.of(size, plan.schedules[index], WIDE_PARTS) for trials, plan in (other, plain)]
        if not race.is_within(trial, plain_trial, _MAX_LOSS if index else _MIN_GAIN):
            return False
    return True
