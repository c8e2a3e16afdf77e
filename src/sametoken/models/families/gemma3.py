"""Gemma 3's text model: Gemma 2 with norms on each head in place of caps, and a rope base for each kind of layer."""

import math
from dataclasses import replace

from ...loader.config import Config
from ..config import read_sliding_layers, read_sliding_window
from ..layers.rope import read_rope
from ..model import Model
from . import gemma2, qwen


def build(config: Config) -> Model:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    # The larger models' configs leave out whatever has its default.
    config = config.with_defaults(
        vocab_size=262208, num_attention_heads=8, max_position_embeddings=131072, rope_theta=1e6
    )
    rope_by_type = config.section("rope_parameters")
    cfg = gemma2.read_config(config.overridden(rope_parameters=rope_by_type.get("full_attention")))
    local_config = config.overridden(
        rope_parameters=rope_by_type.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=config.number("rope_local_base_freq", 1e4),
    )
    local_rope, window = read_rope(local_config, cfg.heads.head_dim)[0], read_sliding_window(config, 4096)
    scale, period = 1 / math.sqrt(config.size("query_pre_attn_scalar", 256)), config.size("sliding_window_pattern", 6)
    by_default, layers = [(index + 1) % period > 0 for index in range(cfg.num_hidden_layers)], []
    for index, is_sliding in enumerate(read_sliding_layers(config, by_default)):
        attention = replace(qwen.qwen3_attention(cfg, index), scale=scale)
        if is_sliding:
            attention = replace(attention, rope=local_rope, sliding_window=window)
        layers.append(gemma2.layer(cfg, index, attention))
    return gemma2.model(config, cfg, layers)
