"""Finds the fastest of some candidates with a noisy clock.

Candidates take turns, and each time is compared with the others of its round. So a machine that speeds up or slows down
misleads nothing, and the median drops the rounds in which something else ran.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

Trial = Callable[[], float]
"""Runs once, and returns the seconds that it took."""

_HEATS = ((3, 7), (5, 3), (9, 1))  # the rounds of each, and how many candidates go on
_PAIRED_ROUNDS, _MAX_PAIRED_ROUNDS = 12, 96
_LEAST_GAIN = 0.01
_MAX_SECONDS = 0.4  # after which no heat starts, so that a slow machine is not kept waiting


def fastest(trials: Sequence[Trial]) -> int:
    """The first is the default. It runs in every heat, and stays unless another is clearly faster."""
    left, seconds = list(range(len(trials))), np.empty((0, len(trials)))
    deadline = time.perf_counter() + _MAX_SECONDS
    for num_rounds, num_going_on in _HEATS:
        seconds = np.vstack([seconds, _rounds([trials[each] for each in left], num_rounds)])
        relative = seconds / np.median(seconds, axis=1, keepdims=True)
        scores = np.median(relative, axis=0)
        is_last = time.perf_counter() > deadline
        kept = sorted({0, *np.argsort(scores)[: 1 if is_last else num_going_on]})
        left, seconds = [left[each] for each in kept], seconds[:, kept]
        if is_last:
            break
    return left[-1] if np.median(seconds[:, -1] / seconds[:, 0]) < 1 - _LEAST_GAIN else 0


def is_within(trial: Trial, other: Trial, max_ratio: float) -> bool:
    """Whether one takes at most this share of the other's time. The closer that is, the more rounds it runs."""
    ratios, deadline = np.empty(0), time.perf_counter() + _MAX_SECONDS
    while len(ratios) < _MAX_PAIRED_ROUNDS and (not len(ratios) or time.perf_counter() < deadline):
        ratios = np.append(ratios, np.divide(*_rounds([trial, other], _PAIRED_ROUNDS).T))
        if abs(np.mean(ratios <= max_ratio) - 0.5) > 1.25 / np.sqrt(len(ratios)):  # a sign test, at 2.5 deviations
            break
    return bool(np.median(ratios) <= max_ratio)


def _rounds(trials: Sequence[Trial], num_rounds: int) -> np.ndarray:
    """[round, trial]. Every other round runs backwards, so that no trial always follows the same one."""
    return np.array([[each() for each in trials[::way]][::way] for way in np.resize([1, -1], num_rounds)])
