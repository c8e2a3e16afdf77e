"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation."""

from dataclasses import replace

from ...backends.ops import ClampedSwiGLU, Routing
from ...loader.config import Config
from ..config import ModelConfig, read_experts, read_sliding_layers, read_sliding_window
from ..layers import Experts, Linear, MoE
from ..model import Model
from . import llama

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: Config) -> Model:
    config = config.with_defaults(head_dim=64, num_key_value_heads=8, attention_bias=True, rms_norm_eps=1e-5)
    config = config.with_defaults(max_position_embeddings=131072, rope_theta=150000.0, rope_parameters=_ROPE)
    cfg, window, layers = llama.read_config(config), read_sliding_window(config, 128), []
    by_default = [index % 2 == 0 for index in range(cfg.num_hidden_layers)]
    for index, is_sliding in enumerate(read_sliding_layers(config, by_default)):
        attention = replace(
            llama.attention(cfg, index),
            sliding_window=window if is_sliding else None,
            sinks=f"layers.{index}.self_attn.sinks",
        )
        layers.append(llama.layer(cfg, index, attention, _moe(config, cfg, index)))
    return llama.model(cfg, layers)


def _moe(config: Config, cfg: ModelConfig, index: int) -> MoE:
    name, (num_experts, top_k) = f"layers.{index}.mlp", read_experts(config, 128, 4)
    activation = ClampedSwiGLU(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
    sizes = (num_experts, cfg.hidden_size, cfg.intermediate_size)
    return MoE(
        router=Linear.exact({f"{name}.router": num_experts}, cfg.hidden_size, bias=True),
        routing=Routing(top_k),
        experts=Experts(f"{name}.experts", *sizes, activation, bias=True, interleaved=True),
    )
