"""Phi-3: Llama with its matrices stored already stacked, and perhaps a window."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture
from . import llama, mistral

NAMES = replace(llama.NAMES, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))


def read(config: Config) -> Architecture:
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its early names for LongRoPE
        config = config.overridden(rope_scaling={**scaling.values, "rope_type": "longrope"})
    config = config.with_defaults(
        num_key_value_heads=None,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        sliding_window=None,
    )
    return replace(mistral.read(config), names=NAMES)
