"""Ministral 3: Mistral with YaRN, and queries that grow with each multiple of the original context."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_sliding_window
from ..layers import ScaleByPosition
from ..model import Model
from . import llama

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def build(config: Config) -> Model:
    config = config.with_defaults(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5)
    config = config.with_defaults(max_position_embeddings=262144, rope_parameters=_ROPE)
    cfg, window = llama.read_config(config), read_sliding_window(config, None)
    rope, growth = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters"), None
    if beta := rope.number("llama_4_scaling_beta", 0):
        growth = ScaleByPosition(beta, rope.size("original_max_position_embeddings"), cfg.max_position_embeddings)
    layers = (
        llama.layer(cfg, index, replace(llama.attention(cfg, index), sliding_window=window, q_scale=growth))
        for index in range(cfg.num_hidden_layers)
    )
    return llama.model(cfg, layers)
