"""Gemma 2: Llama with a norm after each part too, a window in every other layer, and soft-capped scores and logits."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...loader.config import Config
from ..config import ModelConfig, read_activation, read_sliding_layers, read_sliding_window, read_softcap
from ..layers import PreNormLayer, SoftCap, Transform
from ..model import Model
from . import llama


def build(config: Config) -> Model:
    if config.get("use_bidirectional_attention"):
        config.refuse("use_bidirectional_attention is not supported")
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    cfg, window = read_config(config), read_sliding_window(config, 4096)
    scale, softcap = 1 / math.sqrt(config.size("query_pre_attn_scalar", 256)), read_softcap(config, "attn")
    by_default, layers = [index % 2 == 0 for index in range(cfg.num_hidden_layers)], []
    for index, is_sliding in enumerate(read_sliding_layers(config, by_default)):
        attention = replace(llama.attention(cfg, index), scale=scale, softcap=softcap)
        layers.append(layer(cfg, index, replace(attention, sliding_window=window if is_sliding else None)))
    return model(config, cfg, layers)


def read_config(config: Config) -> ModelConfig:
    cfg = llama.read_config(config.with_defaults(head_dim=256, num_key_value_heads=4, tie_word_embeddings=True))
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    return replace(cfg, hidden_act=activation, norm_weight_offset=config.number("norm_weight_offset", 1))


def layer(cfg: ModelConfig, index: int, mixer: Transform) -> PreNormLayer:
    name = f"layers.{index}"
    return PreNormLayer(
        mixer_norm=llama.norm(cfg, f"{name}.input_layernorm"),
        mixer=mixer,
        mixer_output_norm=llama.norm(cfg, f"{name}.post_attention_layernorm"),
        ffn_norm=llama.norm(cfg, f"{name}.pre_feedforward_layernorm"),
        ffn=llama.mlp(cfg, index),
        ffn_output_norm=llama.norm(cfg, f"{name}.post_feedforward_layernorm"),
    )


def model(config: Config, cfg: ModelConfig, layers: Iterable[PreNormLayer]) -> Model:
    cap = read_softcap(config, "final")
    return replace(
        llama.model(cfg, layers),
        embedding_scale=math.sqrt(cfg.hidden_size),
        logits_transform=SoftCap(cap) if cap else None,
    )
