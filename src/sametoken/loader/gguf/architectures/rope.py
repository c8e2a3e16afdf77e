"""Rope settings, as transformers' `rope_parameters`."""

import math
from typing import Any

from .keys import Keys
from .source import Source

_MAX_FACTOR = 4096
_STILL = 1e29  # the converter divides by more than this where a pair does not turn at all


def read_rope(source: Source, head_dim: int, *, may_be_partial: bool = True) -> dict[str, Any]:
    keys = source.keys
    rotary_dim = keys.size("rope.dimension_count", head_dim, most=head_dim)
    if rotary_dim % 2 or (rotary_dim < head_dim and not may_be_partial):
        keys.refuse("rope.dimension_count", f"is {rotary_dim}, which is not supported for heads of {head_dim}")
    rope: dict[str, Any] = {
        "rope_theta": read_base(keys, "rope.freq_base", 1e4),
        "partial_rotary_factor": ratio(rotary_dim, head_dim),
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length")
        or keys.size("context_length"),
    }
    if "rope_freqs.weight" in source:
        rope["frequency_divisors"] = _read_factors(source, "rope_freqs.weight", rotary_dim)
    kind = keys.text("rope.scaling.type", "linear")
    factor_key = "rope.scale_linear" if "rope.scaling.factor" not in keys else "rope.scaling.factor"
    if not 1 <= (factor := keys.number(factor_key, 0) or 1) <= _MAX_FACTOR:
        keys.refuse(factor_key, f"must be from 1 to {_MAX_FACTOR}, not {factor:g}")
    if kind == "longrope" or "rope_factors_short.weight" in source:
        keys.expect(factor_key, 1)
        return rope | _longrope(source, rotary_dim)
    if kind == "yarn":
        return rope | _yarn(keys, factor)
    if kind not in ("linear", "none"):
        keys.refuse("rope.scaling.type", f"{kind!r} is not supported. These are: none, linear, yarn, longrope")
    return rope | ({"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {})


def read_base(keys: Keys, key: str, default: float) -> float:
    base = keys.number(key, default)
    return base if base > 1 else keys.refuse(key, f"must be above 1, not {base:g}")


def ratio(part: int, whole: int) -> float:
    """A share that gives `part` again when it is multiplied by `whole` and rounded down."""
    return part // whole if part % whole == 0 else (part + 0.5) / whole


def _yarn(keys: Keys, factor: float) -> dict[str, Any]:
    rope = {"rope_type": "yarn", "factor": factor, "mscale": 1.0}
    if "rope.scaling.yarn_truncate" in keys:
        rope["truncate"] = keys.flag("rope.scaling.yarn_truncate", True)
    for key, name in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("log_multiplier", "mscale_all_dim")):
        rope[name] = keys.number(f"rope.scaling.yarn_{key}", 0)
    # The converter stores two settings under this key. `attention_factor` sharpens attention. A value below 1 is
    # `attn_factor`, which has no effect in transformers or in llama.cpp.
    if (sharpening := keys.number("rope.scaling.yarn_attn_factor", 0)) >= 1:
        rope["attention_factor"] = sharpening
    return rope


def _longrope(source: Source, rotary_dim: int) -> dict[str, Any]:
    source.take("rope_factors_long.weight")  # our context ends where they would begin
    return {
        "rope_type": "longrope",
        "short_factor": _read_factors(source, "rope_factors_short.weight", rotary_dim),
        "attention_factor": source.keys.number("rope.scaling.attn_factor", 1),
    }


def _read_factors(source: Source, name: str, rotary_dim: int) -> list[float]:
    factors = [float(each) for each in source.take_reshaped(name, (rotary_dim // 2,), "rope.dimension_count").read()]
    if not all(factor > 0 for factor in factors):
        source.refuse(name, "must hold numbers above 0")
    return [math.inf if factor > _STILL else factor for factor in factors]
