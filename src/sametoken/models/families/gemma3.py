"""Gemma 3's text model: Llama with more norms, and mostly local layers that have their own rope base."""

import math
from dataclasses import replace

from ...loader.config import Config
from ..config import ModelConfig, read_activation, read_sliding_layers, read_sliding_window
from ..layers import Attention, PreNormLayer, RMSNorm
from ..layers.rope import read_rope
from ..model import Model
from . import llama


def build(config: Config) -> Model:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    config = config.with_defaults(
        head_dim=256, num_key_value_heads=4, max_position_embeddings=131072, tie_word_embeddings=True, rope_theta=1e6
    )
    rope_by_type = config.section("rope_parameters")
    cfg = llama.read_config(config.overridden(rope_parameters=rope_by_type.get("full_attention")))
    cfg = replace(cfg, hidden_act=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))
    local_config = config.overridden(
        rope_parameters=rope_by_type.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=config.number("rope_local_base_freq", 1e4),
    )
    local_rope, window = read_rope(local_config, cfg.heads.head_dim)[0], read_sliding_window(config, 4096)
    scale, period = 1 / math.sqrt(config.size("query_pre_attn_scalar", 256)), config.size("sliding_window_pattern", 6)
    by_default, layers = [(index + 1) % period > 0 for index in range(cfg.num_hidden_layers)], []
    for index, is_sliding in enumerate(read_sliding_layers(config, by_default)):
        attention = replace(llama.attention(cfg, index), scale=scale)
        if is_sliding:
            attention = replace(attention, rope=local_rope, sliding_window=window)
        layers.append(_layer(cfg, index, attention))
    return replace(llama.model(cfg, layers), norm=_norm(cfg, "norm"), embedding_scale=math.sqrt(cfg.hidden_size))


def _layer(cfg: ModelConfig, index: int, attention: Attention) -> PreNormLayer:
    name = f"layers.{index}"
    q_norm, k_norm = (_norm(cfg, f"{name}.self_attn.{each}_norm", cfg.heads.head_dim) for each in "qk")
    return PreNormLayer(
        mixer_norm=_norm(cfg, f"{name}.input_layernorm"),
        mixer=replace(attention, q_norm=q_norm, k_norm=k_norm),
        mixer_output_norm=_norm(cfg, f"{name}.post_attention_layernorm"),
        ffn_norm=_norm(cfg, f"{name}.pre_feedforward_layernorm"),
        ffn=llama.mlp(cfg, index),
        ffn_output_norm=_norm(cfg, f"{name}.post_feedforward_layernorm"),
    )


def _norm(cfg: ModelConfig, name: str, size: int | None = None) -> RMSNorm:
    return RMSNorm(name, size or cfg.hidden_size, cfg.norm_eps, weight_offset=1.0)
