"""BART: the first transformer, with learned positions. mBART has its norms first, and Marian has sinusoids."""

import functools
import math
from dataclasses import replace
from typing import Any

from ...loader.config import Config
from ..config import ModelConfig, read_activation
from ..layers import Bias, CrossAttention, Embedding, EncoderAttention, Layer, Linear, PostNormLayer, PreNormLayer
from ..layers.module import Transform
from ..layers.positions import sinusoids
from ..model import Model, TextEncoder
from . import gpt2

SHARED_EMBEDDING = (("encoder.embed_tokens.", "shared."), ("decoder.embed_tokens.", "shared."))


def build(config: Config) -> Model:
    """For all three."""
    if not config.flag("is_encoder_decoder", True):
        config.refuse("is_encoder_decoder=false is not supported")
    if not config.flag("share_encoder_decoder_embeddings", True):
        config.refuse("share_encoder_decoder_embeddings=false is not supported")
    cfg = read_config(config, "decoder", config.size("max_position_embeddings", 1024))
    encoder_cfg = read_config(config, "encoder", cfg.max_position_embeddings)
    return Model(
        **_stack(config, cfg, "decoder"),
        lm_head=Linear.head("lm_head", cfg.vocab_size, cfg.hidden_size),
        logits_transform=Bias("final_logits_bias", cfg.vocab_size),
        text_encoder=TextEncoder(**_stack(config, encoder_cfg, "encoder")),
        base_model_prefix="model.",
        renames=SHARED_EMBEDDING if cfg.tie_word_embeddings else (),
        unused_prefixes=("encoder.version", "decoder.version", *(() if cfg.tie_word_embeddings else ("shared.",))),
        max_position_embeddings=cfg.max_position_embeddings,
        tie_word_embeddings=cfg.tie_word_embeddings,
        draft_bits=8,
    )


def read_config(config: Config, side: str, max_position_embeddings: int) -> ModelConfig:
    cfg = gpt2.read_config(
        config,
        max_position_embeddings,
        hidden_size="d_model",
        num_heads=f"{side}_attention_heads",
        num_layers=f"{side}_layers",
        intermediate_size=f"{side}_ffn_dim",
    )
    return replace(cfg, hidden_act=read_activation(config, "activation_function", "gelu"))


def _stack(config: Config, cfg: ModelConfig, side: str) -> dict[str, Any]:
    """The fields that a `Model` and a `TextEncoder` have in common."""
    kind, sizes = config.text("model_type"), (cfg.max_position_embeddings, cfg.hidden_size)
    positions = Embedding(f"{side}.embed_positions", *sizes, index="positions", num_unused=2)
    if kind == "marian":
        positions = replace(positions, num_unused=0, default=functools.partial(sinusoids, *sizes))
    table = "shared" if cfg.tie_word_embeddings else f"{side}.embed_tokens"
    return {
        "embed_tokens": Embedding(table, cfg.vocab_size, cfg.hidden_size),
        "embedding_scale": math.sqrt(cfg.hidden_size) if config.flag("scale_embedding", False) else 1.0,
        "embed_positions": positions,
        "other_inputs": None if kind == "marian" else gpt2.norm(cfg, f"{side}.layernorm_embedding"),
        "layers": tuple(_layer(cfg, side, index, kind == "mbart") for index in range(cfg.num_hidden_layers)),
        "norm": gpt2.norm(cfg, f"{side}.layer_norm") if kind == "mbart" else None,
    }


def _layer(cfg: ModelConfig, side: str, index: int, is_pre_norm: bool) -> Layer:
    name = f"{side}.layers.{index}"
    attention = gpt2.attention(cfg, f"{name}.self_attn", gpt2.QKV, "out_proj")
    if side == "encoder":
        return layer(cfg, name, EncoderAttention.like(attention), is_pre_norm=is_pre_norm)
    cross = gpt2.attention(cfg, f"{name}.encoder_attn", gpt2.QKV, "out_proj")
    return layer(cfg, name, attention, CrossAttention.like(cross, cfg.max_position_embeddings), is_pre_norm=is_pre_norm)


def layer(
    cfg: ModelConfig, name: str, mixer: Transform, cross: CrossAttention | None = None, *, is_pre_norm: bool = True
) -> Layer:
    """Builds a layer with BART's names, which OPT and Whisper have too."""
    return (PreNormLayer if is_pre_norm else PostNormLayer)(
        mixer_norm=gpt2.norm(cfg, f"{name}.self_attn_layer_norm"),
        mixer=mixer,
        cross_attention_norm=gpt2.norm(cfg, f"{name}.encoder_attn_layer_norm") if cross else None,
        cross_attention=cross,
        ffn_norm=gpt2.norm(cfg, f"{name}.final_layer_norm"),
        ffn=gpt2.mlp(cfg, f"{name}.fc1", f"{name}.fc2"),
    )
