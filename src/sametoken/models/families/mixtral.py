"""Mixtral: Mistral with experts."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_experts, read_sliding_window
from ..model import Model
from . import llama, qwen3_moe


def build(config: Config) -> Model:
    cfg = llama.read_config(
        config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5, rope_theta=1e6)
    )
    window, layers = read_sliding_window(config, None), []
    for index in range(cfg.num_hidden_layers):
        moe = qwen3_moe.moe(cfg, index, cfg.intermediate_size, *read_experts(config, 8, 2))
        moe = replace(moe, experts=replace(moe.experts, projections=("w1", "w3", "w2")))
        layers.append(llama.layer(cfg, index, replace(llama.attention(cfg, index), sliding_window=window), moe))
    return replace(llama.model(cfg, layers), renames=((".block_sparse_moe.", ".mlp."),))
