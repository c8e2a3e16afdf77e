"""OLMo 2: Llama with its norms after each part, and one over all queries and one over all keys. Olmo 3 adds windows."""

from dataclasses import replace

from ...loader.config import Config
from ..config import ModelConfig, read_sliding_layers, read_sliding_window
from ..layers import OutputNormLayer
from ..layers.rope import read_rope
from ..model import Model
from . import llama


def build_olmo2(config: Config) -> Model:
    cfg = llama.read_config(config.with_defaults(rms_norm_eps=1e-5))
    return llama.model(cfg, (_layer(cfg, index, None) for index in range(cfg.num_hidden_layers)))


def build_olmo3(config: Config) -> Model:
    """`rope_scaling` is for the layers without a window alone."""
    config, rope_by_type = config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5), config.section("rope_parameters")
    cfg = llama.read_config(config.overridden(rope_parameters=rope_by_type.get("full_attention")))
    local_config = config.overridden(rope_parameters=rope_by_type.get("sliding_attention"), rope_scaling=None)
    local, window = replace(cfg, rope=read_rope(local_config, cfg.heads.head_dim)[0]), read_sliding_window(config, 4096)
    sliding = read_sliding_layers(config, [(index + 1) % 4 > 0 for index in range(cfg.num_hidden_layers)])
    return llama.model(
        cfg, (_layer(local, index, window) if each else _layer(cfg, index, None) for index, each in enumerate(sliding))
    )


def _layer(cfg: ModelConfig, index: int, window: int | None) -> OutputNormLayer:
    name, (query_size, key_size, _) = f"layers.{index}", cfg.heads.qkv_sizes
    attention = replace(
        llama.attention(cfg, index),
        q_norm=llama.norm(cfg, f"{name}.self_attn.q_norm", query_size),
        k_norm=llama.norm(cfg, f"{name}.self_attn.k_norm", key_size),
        sliding_window=window,
    )
    return OutputNormLayer(
        mixer_norm=llama.norm(cfg, f"{name}.post_attention_layernorm"),
        mixer=attention,
        ffn_norm=llama.norm(cfg, f"{name}.post_feedforward_layernorm"),
        ffn=llama.mlp(cfg, index),
    )
