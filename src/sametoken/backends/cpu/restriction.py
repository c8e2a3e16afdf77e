"""Applies what a sequence's rules ask of a choice, in steps that are exact on every CPU."""

import math

import numpy as np
from numpy.typing import NDArray

from ..choice import Choice

_HALVINGS = 12


def restricted(choice: Choice, logits: NDArray[np.float32]) -> NDArray[np.float32]:
    scores = logits if choice.adjusted is None else choice.adjusted
    scores = np.where(True if choice.allowed is None else choice.allowed, scores, np.float32(-np.inf))
    if 0 < choice.tail < len(scores) and _outweigh(scores[choice.tail :], float(scores[: choice.tail].max())):
        scores[: choice.tail] = -np.inf
    return scores


def _outweigh(logits: NDArray[np.float32], rival: float) -> bool:
    """Whether these are together likelier than one other token. `np.exp` and `np.sum` differ between CPUs."""
    if not math.isfinite(rival) or not -30 < float(logits.max()) - rival <= 0:
        return float(logits.max()) > rival
    small = np.maximum(logits.astype(np.float64) - rival, -64) / 2**_HALVINGS
    odds = 1 + small * (1 + small * (1 / 2 + small / 6))
    for _ in range(_HALVINGS):
        odds *= odds
    return math.fsum(odds.tolist()) > 1
