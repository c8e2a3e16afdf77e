"""Qwen2: Llama with biases on queries, keys and values. Qwen3 has a norm on each head instead."""

from collections.abc import Callable
from dataclasses import replace

from ...loader.config import Config
from ..config import ModelConfig, read_sliding_layers, read_sliding_window
from ..layers import Attention
from ..model import Model
from . import llama


def build_qwen2(config: Config) -> Model:
    return _build(config, _qwen2_attention)


def build_qwen3(config: Config) -> Model:
    return _build(config.with_defaults(head_dim=128), qwen3_attention)


def _qwen2_attention(cfg: ModelConfig, index: int) -> Attention:
    attention = llama.attention(replace(cfg, attention_bias=False), index)
    return replace(attention, qkv_proj=replace(attention.qkv_proj, bias=True))


def qwen3_attention(cfg: ModelConfig, index: int) -> Attention:
    return replace(
        llama.attention(cfg, index),
        q_norm=llama.norm(cfg, f"layers.{index}.self_attn.q_norm", cfg.heads.head_dim),
        k_norm=llama.norm(cfg, f"layers.{index}.self_attn.k_norm", cfg.heads.head_dim),
    )


def _build(config: Config, attention: Callable[[ModelConfig, int], Attention]) -> Model:
    cfg = llama.read_config(config.with_defaults(max_position_embeddings=32768))
    window = read_sliding_window(config, 4096) if config.flag("use_sliding_window", False) else None
    first_sliding, layers = config.number("max_window_layers", 28), []
    by_default = [index >= first_sliding for index in range(cfg.num_hidden_layers)]
    for index, is_sliding in enumerate(read_sliding_layers(config, by_default)):
        mixer = replace(attention(cfg, index), sliding_window=window if is_sliding else None)
        layers.append(llama.layer(cfg, index, mixer))
    return llama.model(cfg, layers)
