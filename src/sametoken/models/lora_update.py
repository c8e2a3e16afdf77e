"""What LoRA adds to one weight, and whether a set of weights holds its adapter already.

PEFT records a merge neither in a state dict nor in a folder, so it is read from the numbers. A least-squares fit
gives the multiple of the update that a weight holds beyond its base's: 0 before a merge, and 1 after it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..loader.tensors import FLOAT_TYPES, StoredTensor, Tensors

_FLOAT64_BITS, _BLOCK_ROWS = 53, 1024
_MAX_FITTED_WEIGHTS, _MAX_FITTED_VALUES = 16, 1 << 21
_TOLERANCE, _STANDARD_ERRORS = 0.25, 4  # a fit agrees with a multiple that is within the sum of these
_MAX_ERROR_WITHOUT_BASE = 0.1  # a weaker sign of a merge could be chance, or come from training


@dataclass(frozen=True)
class Update:
    weight: StoredTensor
    up: StoredTensor
    down: StoredTensor
    scale: float
    is_transposed: bool

    def applied(self) -> StoredTensor:
        """The weight with the update, in float32, so that a small one survives."""
        return StoredTensor(self.weight.shape, "float32", self._sum)

    def factors(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Their product has the weight's shape."""
        left, right = self.up.read().astype(np.float64), self.down.read().astype(np.float64)
        return (right.T, left.T) if self.is_transposed else (left, right)

    def _sum(self) -> NDArray[Any]:
        left, right = self.factors()
        bits = (_FLOAT64_BITS - len(right).bit_length()) // 2
        left, right, total = _on_grid(left, 1, bits), _on_grid(right, 0, bits), self.weight.read().astype(np.float32)
        for start in range(0, len(total), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            total[rows] = total[rows] + (left[rows] @ right) * self.scale
        return total


class _Fit(NamedTuple):
    multiple: float
    error: float  # its standard error, if the rest of the weight is unrelated to the update
    update_squares: float
    explained: float  # the share of the difference from the base that the update accounts for

    def agrees_with(self, multiple: float) -> bool:
        return abs(self.multiple - multiple) <= _TOLERANCE + _STANDARD_ERRORS * self.error


def is_merged_without_base(updates: Mapping[str, Update]) -> bool | None:
    """Whether the weights hold their updates. None if the updates are too small to stand out from the weights."""
    if not (fits := _fit_some(updates, None)):
        return False
    verdict = _verdict(fits)
    return None if verdict and _pooled(fits).error > _MAX_ERROR_WITHOUT_BASE else verdict


def is_merged(updates: Mapping[str, Update], base: Tensors, *, changes_base: bool = False) -> bool | None:
    """Whether the weights hold their updates. None if they come from another base, and that hides the answer.

    With `changes_base`, the adapter's initialisation took its first value out of the weights, as PiSSA's does.
    """
    if not (fits := _fit_some(updates, base)):
        return False
    whole = _pooled(fits)
    if whole.multiple < -_TOLERANCE - _STANDARD_ERRORS * whole.error:
        return False  # `base` holds the adapter, and the weights do not
    verdict = _verdict(fits)
    if verdict is False and is_merged_without_base(updates):
        return True  # both hold it
    if verdict is None or (verdict is False and changes_base and any(fit.error for fit in fits)):
        return is_merged_without_base(updates)
    return verdict


def is_merged_at_any_scale(updates: Mapping[str, Update], base: Tensors) -> bool:
    """Whether each weight's difference from the base is mostly a positive multiple of its update."""
    fits = _fit_some(updates, base, is_scale_known=False)
    return bool(fits) and all(fit.multiple > 0 and fit.explained > 0.5 for fit in fits)


def _verdict(fits: list[_Fit]) -> bool | None:
    before, after = (all(fit.agrees_with(multiple) for fit in (*fits, _pooled(fits))) for multiple in (0, 1))
    return None if before == after else after


def _pooled(fits: list[_Fit]) -> _Fit:
    total = sum(fit.update_squares for fit in fits)
    multiple = sum(fit.multiple * fit.update_squares for fit in fits) / total
    return _Fit(multiple, math.hypot(*(fit.error * fit.update_squares for fit in fits)) / total, total, math.nan)


def _fit_some(updates: Mapping[str, Update], base: Tensors | None, *, is_scale_known: bool = True) -> list[_Fit]:
    """For a few weights from all depths, so that the cost does not grow with the model."""
    names = sorted(name for name, each in updates.items() if each.up.read().any() and each.down.read().any())
    chosen = names[:: math.ceil(len(names) / _MAX_FITTED_WEIGHTS) or 1]
    fits = (_fit(updates[name], None if base is None else base.get(name), is_scale_known) for name in chosen)
    return [fit for fit in fits if fit]


def _fit(update: Update, base: StoredTensor | None, is_scale_known: bool) -> _Fit | None:
    """On the rows that change most. None if a merge would leave them as they are."""
    left, right = update.factors()
    rows = np.argsort(-np.abs(left).sum(1), kind="stable")[: max(_MAX_FITTED_VALUES // right.shape[1], 1)]
    stored, change = update.weight.read()[rows], (left[rows] @ right) * update.scale
    difference = stored.astype(np.float64)
    if base and base.shape == update.weight.shape and base.type_name in FLOAT_TYPES:
        start = base.read()[rows].astype(stored.dtype).astype(np.float64)
        difference -= start
        if is_scale_known:  # a merge in 16 bits rounds much of a small update away
            change = (start + change).astype(np.float32).astype(stored.dtype).astype(np.float64) - start
    squares, total = float(np.vdot(change, change)), float(np.vdot(difference, difference))
    if not 0 < squares < math.inf or not math.isfinite(total):
        return None
    multiple = float(np.vdot(difference, change)) / squares
    rest = max(total - multiple**2 * squares, 0)
    return _Fit(multiple, math.sqrt(rest / change.size / squares), squares, 1 - rest / total if total else 0)


def _on_grid(values: NDArray[np.float64], axis: int, bits: int) -> NDArray[np.float64]:
    """Rounded to so few bits below each line's largest that their product is exact, in whatever order a BLAS adds."""
    exponents = np.frexp(np.abs(values).max(axis, keepdims=True))[1] - bits
    rounded: NDArray[np.float64] = np.ldexp(np.rint(np.ldexp(values, -exponents)), exponents)
    return rounded
