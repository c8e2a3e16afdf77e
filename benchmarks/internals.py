"""What only sametoken's insides can show. A worker imports this, and runs it on its engine's thread."""

import collections
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from sametoken.backends import ops
from sametoken.backends.cache_spec import pages_for
from sametoken.backends.cpu import limits
from sametoken.backends.cpu.tuning import race, tuner
from sametoken.backends.cpu.tuning.candidates import RANGES, schedules
from sametoken.backends.cpu.tuning.trials import WIDE_PARTS, Trials
from sametoken.backends.interface import Span
from sametoken.kernels.language.compiler import wait_until_compiled
from sametoken.kernels.language.cpu import target

from .turns import take_turns

_probes = functools.cache(limits.Probes)


def finish_loading(core: Any, is_avx2: bool) -> None:
    """Compiling in the background would disturb the next engine's tuning."""
    if is_avx2 and "avx512f" in target.FEATURES:
        raise RuntimeError("sametoken was imported before its CPU was chosen")
    wait_until_compiled()


def bandwidths(core: Any) -> list[float]:
    """Bytes a second, for each pattern of reads."""
    return _probes(core.runner.backend._pool).bandwidths()


def bandwidth_share(core: Any, step_seconds: float, probed: list[list[float]]) -> float:
    """How fast a step reads its packed weights, as a share of the best of the probes' patterns."""
    num_bytes = sum(each.data.nbytes + getattr(each.multiplier().side, "nbytes", 0) for each in _matrices(core))
    return num_bytes / step_seconds / limits.sustained(probed)


def time_steps(
    core: Any, prompts: Sequence[list[int]], shapes: Sequence[tuple[int, int]], num_rounds: int
) -> tuple[float, list[list[float]]]:
    """The seconds of the prompts' prefill, and of each round's pass for each shape: sequences, and rows for each."""
    length = len(prompts[0])
    num_pages = pages_for(2 * length)

    def timed(num_sequences: int, start: int, num_rows: int, num_logits: int) -> float:
        spans = []
        for number, prompt in enumerate(prompts[:num_sequences]):
            pages = list(range(number * num_pages, (number + 1) * num_pages))
            spans.append(Span(prompt[:num_rows], range(start, start + num_rows), start, [pages], num_logits))
        started = time.perf_counter()
        core.runner.run(spans)
        return time.perf_counter() - started

    prefill = timed(len(prompts), 0, length, 1)
    steps = [functools.partial(timed, num_sequences, length, rows, rows) for num_sequences, rows in shapes]
    return prefill, take_turns(steps, num_rounds, pause_seconds=0)


def judge_tuner(core: Any, num_runs: int, num_rounds: int) -> dict[int, list[float]]:
    """For each range of rows and each run, the time of the tuner's choice over the best candidate's.

    The type is the one that the model has most of. After each run, all candidates take `num_rounds` turns with new
    trials, and the rounds of all runs together are the reference. No plan is stored.
    """
    pool, by_type = core.runner.backend._pool, collections.defaultdict(list)
    for each in _matrices(core):
        by_type[each.multiplier().type_name].append(each)
    matrix = max(by_type.values(), key=lambda same: sum(each.data.nbytes for each in same))[0]
    candidates = {rows: schedules(matrix.multiplier(), rows) for rows in RANGES}
    plans, relative = [], collections.defaultdict(list)
    for _ in range(num_runs):
        plans.append(tuner._measure(Trials(matrix, pool), lambda _: None))
        trials = Trials(matrix, pool)
        for rows, listed in candidates.items():
            size = trials.size_for(rows, listed[0])
            seconds = race._rounds([trials.of(size, each, WIDE_PARTS) for each in listed], num_rounds)
            relative[rows].extend(seconds / np.median(seconds, axis=1, keepdims=True))
    ratios = {}
    for index, (rows, listed) in enumerate(candidates.items()):
        scores = np.median(relative[rows], axis=0)
        ratios[rows] = [float(scores[listed.index(plan.schedules[index])] / scores.min()) for plan in plans]
    return ratios


def _matrices(core: Any) -> list[Any]:
    """Those that a pass of a model without experts multiplies with."""
    loaded = core.runner.loaded
    products = (op for op in loaded.model.graph.ops if isinstance(op, ops.Linear))
    return [matrix for op in products for matrix in loaded.weights[op.weight].matrices]
