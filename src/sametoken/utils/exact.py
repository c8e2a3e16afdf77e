"""Functions whose results differ between maths libraries, computed alike everywhere."""

import decimal
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CONTEXT = decimal.Context(prec=25)
_HALVINGS = 12
_NEGLIGIBLE = 30  # a term that is this far below the largest is left out of a sum


def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(decimal.Decimal(base), decimal.Decimal(exponent)))


def exact_log(value: float) -> float:
    return float(_CONTEXT.ln(decimal.Decimal(value)))


def exact_exp(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """For values up to about 30, to seven digits. Those below -64 count as -64."""
    small = np.maximum(values, -64) / 2**_HALVINGS
    powers: NDArray[np.float64] = 1 + small * (1 + small * (1 / 2 + small / 6))
    for _ in range(_HALVINGS):
        powers *= powers
    return powers


def log_sum_exp(values: NDArray[Any]) -> float:
    """It is 0 for values that are all minus infinity, so that subtracting it leaves them so."""
    if not math.isfinite(largest := float(values.max())):
        return 0.0
    terms = exact_exp(values[values > largest - _NEGLIGIBLE].astype(np.float64) - largest)
    return largest + exact_log(float(terms.cumsum()[-1]))  # `sum` has an order that depends on the CPU
