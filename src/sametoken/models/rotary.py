"""Rotary frequencies. Each step rounds to float32 where transformers holds one, by arithmetic alike on all machines."""

import decimal
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Rotary
from ..checkpoints.config import Config

_Frequencies = NDArray[np.float32]


def read_rotary(config: Config, head_width: int, default_base: float = 10000.0) -> Rotary:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind in ("dynamic", "longrope", "su"):
        settings.refuse(
            f"the rope type {kind!r} is not supported: its angles depend on the sequence's length so far,"
            " so chunking and caching would change the output"
        )
    if kind not in _SCALINGS:
        settings.refuse(f"the rope type {kind!r} is not supported. These are: {', '.join(_SCALINGS)}")
    base = settings.number("rope_theta", config.number("rope_theta", default_base))
    if base < 1 or head_width % 2:
        config.refuse(
            f"rotary encoding needs an even head width and a rope_theta of 1 or more, not {head_width}, {base}"
        )
    exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
    frequencies = np.float32(1) / np.array([_power(base, exponent) for exponent in exponents.tolist()], np.float32)
    with np.errstate(all="ignore"):
        frequencies = _SCALINGS[kind](frequencies, settings)
    if not all(0 <= frequency <= 1 for frequency in frequencies):
        settings.refuse("these settings give rotary frequencies outside 0 to 1")
    return Rotary(tuple(frequencies.tolist()))


def _power(base: float, exponent: float) -> float:
    """In decimal arithmetic, because `pow` differs between maths libraries."""
    return float(decimal.Context(prec=25).power(decimal.Decimal(base), decimal.Decimal(exponent)))


def _llama3(frequencies: _Frequencies, settings: Config) -> _Frequencies:
    """Slow the waves that are long beside the original context, keep the short ones, and blend those between."""
    factor, context = settings.number("factor"), settings.size("original_max_position_embeddings")
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = context / (2 * math.pi / frequencies)
    kept = (turns - low) / (high - low)
    blended = (1 - kept) * frequencies / factor + kept * frequencies
    return np.where(turns < low, frequencies / factor, np.where(turns > high, frequencies, blended))


_SCALINGS: dict[str, Callable[[_Frequencies, Config], _Frequencies]] = {
    "default": lambda frequencies, settings: frequencies,
    "llama3": _llama3,
}
