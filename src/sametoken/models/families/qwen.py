"""Qwen2: Llama with biases on queries, keys and values. Qwen3 has a norm on each head instead."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, read_sliding_layers, read_window
from . import llama

QWEN3_NAMES = replace(llama.NAMES, head_norms=("self_attn.q_norm", "self_attn.k_norm"))


def read_qwen2(config: Config) -> Architecture:
    return replace(_read(config), qkv_bias=True, attention_out_bias=False)


def read_qwen3(config: Config) -> Architecture:
    return replace(_read(config.with_defaults(head_dim=128)), names=QWEN3_NAMES)


def _read(config: Config) -> Architecture:
    model = llama.read(config.with_defaults(max_position_embeddings=32768))
    window = read_window(config, 4096) if config.flag("use_sliding_window", False) else None
    first_sliding = config.number("max_window_layers", 28)
    sliding = read_sliding_layers(config, [index >= first_sliding for index in range(len(model.layers))])
    return replace(model, layers=tuple(replace(model.layers[0], window=window if each else None) for each in sliding))
