"""Llama 1 to 3, TinyLlama, SmolLM and others of their layout. Other families start from these parts."""

import math
from collections.abc import Iterable, Sequence

from ...backends.cache_spec import Heads
from ...loader.config import Config
from ..config import ModelConfig, read_activation
from ..layers import MLP, Attention, Embedding, Layer, Linear, PreNormLayer, RMSNorm, Transform
from ..layers.rope import read_rope
from ..model import Model


def build(config: Config) -> Model:
    cfg = read_config(config)
    return model(cfg, (layer(cfg, index, attention(cfg, index)) for index in range(cfg.num_hidden_layers)))


def read_config(config: Config) -> ModelConfig:
    hidden_size, num_heads = config.size("hidden_size"), config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    head_dim = config.size("head_dim", hidden_size // num_heads)
    if num_heads % num_kv_heads:
        config.refuse(f"num_key_value_heads ({num_kv_heads}) does not divide num_attention_heads ({num_heads})")
    rope, max_position_embeddings = read_rope(config, head_dim)
    return ModelConfig(
        vocab_size=config.size("vocab_size"),
        max_position_embeddings=max_position_embeddings,
        hidden_size=hidden_size,
        intermediate_size=config.size("intermediate_size"),
        num_hidden_layers=config.size("num_hidden_layers"),
        heads=Heads(num_heads, num_kv_heads, head_dim),
        hidden_act=read_activation(config, "hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        attention_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
    )


def attention(cfg: ModelConfig, index: int) -> Attention:
    name, (query_size, key_size, value_size) = f"layers.{index}.self_attn", cfg.heads.qkv_sizes
    qkv = {f"{name}.q_proj": query_size, f"{name}.k_proj": key_size, f"{name}.v_proj": value_size}
    return Attention(
        qkv_proj=Linear(qkv, cfg.hidden_size, bias=cfg.attention_bias),
        o_proj=Linear({f"{name}.o_proj": cfg.hidden_size}, query_size, bias=cfg.attention_bias),
        heads=cfg.heads,
        scale=1 / math.sqrt(cfg.heads.head_dim),
        rope=cfg.rope,
    )


def mlp(
    cfg: ModelConfig, index: int, name: str = "mlp", projections: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> MLP:
    (gate, up, down), size = (f"layers.{index}.{name}.{each}" for each in projections), cfg.intermediate_size
    return MLP(
        up_proj=Linear({gate: size, up: size}, cfg.hidden_size, bias=cfg.mlp_bias),
        down_proj=Linear({down: cfg.hidden_size}, size, bias=cfg.mlp_bias),
        activation=cfg.hidden_act,
        gated=True,
    )


def norm(cfg: ModelConfig, name: str, size: int | None = None) -> RMSNorm:
    return RMSNorm(name, size or cfg.hidden_size, cfg.norm_eps, cfg.norm_weight_offset)


def layer(cfg: ModelConfig, index: int, mixer: Transform, ffn: Transform | None = None) -> PreNormLayer:
    return PreNormLayer(
        mixer_norm=norm(cfg, f"layers.{index}.input_layernorm"),
        mixer=mixer,
        ffn_norm=norm(cfg, f"layers.{index}.post_attention_layernorm"),
        ffn=ffn or mlp(cfg, index),
    )


def model(cfg: ModelConfig, layers: Iterable[Layer]) -> Model:
    return Model(
        embed_tokens=Embedding("embed_tokens", cfg.vocab_size, cfg.hidden_size),
        lm_head=Linear.head("lm_head", cfg.vocab_size, cfg.hidden_size),
        layers=tuple(layers),
        norm=norm(cfg, "norm"),
        base_model_prefix="model.",
        max_position_embeddings=cfg.max_position_embeddings,
        tie_word_embeddings=cfg.tie_word_embeddings,
    )
