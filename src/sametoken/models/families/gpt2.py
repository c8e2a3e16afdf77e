"""GPT-2: learned positions, layer norm and biases everywhere. Other families start from these parts."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...backends.cache_spec import Heads
from ...loader.config import Config
from ..config import ModelConfig, read_activation
from ..layers import MLP, Attention, Embedding, Layer, LayerNorm, Linear, PreNormLayer
from ..model import Model

KEYS = {"hidden_size": "n_embd", "num_heads": "n_head", "num_layers": "n_layer", "intermediate_size": "n_inner"}
QKV = ("q_proj", "k_proj", "v_proj")


def build(config: Config) -> Model:
    cfg, layers = read_config(config, config.size("n_positions", 1024), **KEYS), []
    scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    for index in range(cfg.num_hidden_layers):
        name, scale = f"h.{index}", read_scale(config, cfg) / (index + 1 if scales_by_depth else 1)
        mixer = attention(cfg, f"{name}.attn", ["c_attn"], "c_proj", transposed=True)
        ffn = mlp(cfg, f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", transposed=True)
        layers.append(layer(cfg, index, replace(mixer, scale=scale), ffn))
    return model(cfg, layers)


def read_config(
    config: Config,
    max_position_embeddings: int,
    *,
    hidden_size: str = "hidden_size",
    num_heads: str = "num_attention_heads",
    num_layers: str = "num_hidden_layers",
    intermediate_size: str = "intermediate_size",
) -> ModelConfig:
    """The strings are a family's keys for these sizes."""
    size, count = config.size(hidden_size), config.size(num_heads)
    if size % count:
        config.refuse(f"{num_heads} ({count}) does not divide {hidden_size} ({size})")
    return ModelConfig(
        vocab_size=config.size("vocab_size"),
        max_position_embeddings=max_position_embeddings,
        hidden_size=size,
        intermediate_size=config.size(intermediate_size, 4 * size),
        num_hidden_layers=config.size(num_layers),
        heads=Heads(count, count, size // count),
        hidden_act=read_activation(config, "activation_function", "gelu_new"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=config.flag("tie_word_embeddings", True),
    )


def read_scale(config: Config, cfg: ModelConfig) -> float:
    return 1 / math.sqrt(cfg.heads.head_dim) if config.flag("scale_attn_weights", True) else 1.0


def attention(cfg: ModelConfig, name: str, qkv: Sequence[str], out: str, **storage: Any) -> Attention:
    """`qkv` names three projections, or one that holds all three. `storage` goes to each `Linear`."""
    size, options = cfg.hidden_size, {"bias": cfg.attention_bias, **storage}
    return Attention(
        qkv_proj=Linear({f"{name}.{each}": 3 * size // len(qkv) for each in qkv}, size, **options),
        o_proj=Linear({f"{name}.{out}": size}, size, **options),
        heads=cfg.heads,
        scale=1 / math.sqrt(cfg.heads.head_dim),
        rope=cfg.rope,
    )


def mlp(cfg: ModelConfig, up: str, down: str, **storage: Any) -> MLP:
    return MLP(
        up_proj=Linear({up: cfg.intermediate_size}, cfg.hidden_size, bias=cfg.mlp_bias, **storage),
        down_proj=Linear({down: cfg.hidden_size}, cfg.intermediate_size, bias=cfg.mlp_bias, **storage),
        activation=cfg.hidden_act,
    )


def norm(cfg: ModelConfig, name: str) -> LayerNorm:
    return LayerNorm(name, cfg.hidden_size, cfg.norm_eps)


def layer(cfg: ModelConfig, index: int, mixer: Attention, ffn: MLP) -> PreNormLayer:
    name = f"h.{index}"
    return PreNormLayer(mixer_norm=norm(cfg, f"{name}.ln_1"), mixer=mixer, ffn_norm=norm(cfg, f"{name}.ln_2"), ffn=ffn)


def model(cfg: ModelConfig, layers: Iterable[Layer]) -> Model:
    return Model(
        embed_tokens=Embedding("wte", cfg.vocab_size, cfg.hidden_size),
        lm_head=Linear.head("lm_head", cfg.vocab_size, cfg.hidden_size),
        embed_positions=Embedding("wpe", cfg.max_position_embeddings, cfg.hidden_size, index="positions"),
        layers=tuple(layers),
        norm=norm(cfg, "ln_f"),
        base_model_prefix="transformer.",
        max_position_embeddings=cfg.max_position_embeddings,
        tie_word_embeddings=cfg.tie_word_embeddings,
    )
