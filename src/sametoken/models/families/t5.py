"""T5, Flan-T5 and mT5: an encoder and a decoder with RMS norms, and a bias by distance on unscaled scores."""

import math
from dataclasses import replace

from ...backends.cache_spec import Heads
from ...loader.config import Config
from ..config import ModelConfig, read_activation
from ..layers import (
    MLP,
    Attention,
    CrossAttention,
    Embedding,
    EncoderAttention,
    Linear,
    PreNormLayer,
    RelativeBias,
    Scale,
    Transform,
)
from ..model import Model, TextEncoder
from . import bart, llama

_MAX_LENGTH = 16384  # its positions are relative, so it has no limit of its own


def build(config: Config) -> Model:
    """transformers reads a tied head as the sign of the first T5, which scales the decoder's output."""
    is_scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    model = _model(config.with_defaults(feed_forward_proj="relu"))
    return replace(model, logits_transform=Scale(1 / math.sqrt(model.hidden_size)) if is_scaled else None)


def build_mt5(config: Config) -> Model:
    return _model(config.with_defaults(feed_forward_proj="gated-gelu", num_layers=8, num_heads=6, d_ff=1024))


def _model(config: Config) -> Model:
    cfg = _read_config(config)
    embedding, encoder_layers, layers = Embedding("shared", cfg.vocab_size, cfg.hidden_size), [], []
    encoder_bias, decoder_bias = (_bias(config, cfg, side) for side in ("encoder", "decoder"))
    for name in (f"encoder.block.{index}.layer" for index in range(cfg.num_hidden_layers)):
        mixer = EncoderAttention.like(_attention(cfg, f"{name}.0.SelfAttention", encoder_bias))
        encoder_layers.append(_layer(config, cfg, name, mixer, 1))
    for index in range(config.size("num_decoder_layers", cfg.num_hidden_layers)):
        name = f"decoder.block.{index}.layer"
        layer = _layer(config, cfg, name, _attention(cfg, f"{name}.0.SelfAttention", decoder_bias), 2)
        cross = CrossAttention.like(_attention(cfg, f"{name}.1.EncDecAttention", None), _MAX_LENGTH)
        layers.append(
            replace(layer, cross_attention_norm=llama.norm(cfg, f"{name}.1.layer_norm"), cross_attention=cross)
        )
    return Model(
        embed_tokens=embedding,
        lm_head=Linear.head("lm_head", cfg.vocab_size, cfg.hidden_size),
        layers=tuple(layers),
        norm=llama.norm(cfg, "decoder.final_layer_norm"),
        text_encoder=TextEncoder(
            embed_tokens=embedding, layers=tuple(encoder_layers), norm=llama.norm(cfg, "encoder.final_layer_norm")
        ),
        base_model_prefix="",
        renames=bart.SHARED_EMBEDDING,
        unused_prefixes=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.",),
        max_position_embeddings=_MAX_LENGTH,
        tie_word_embeddings=True,
        draft_bits=8,
    )


def _read_config(config: Config) -> ModelConfig:
    num_heads, kind = config.size("num_heads", 8), config.text("feed_forward_proj")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return ModelConfig(
        vocab_size=config.size("vocab_size"),
        max_position_embeddings=_MAX_LENGTH,
        hidden_size=config.size("d_model", 512),
        intermediate_size=config.size("d_ff", 2048),
        num_hidden_layers=config.size("num_layers", 6),
        heads=Heads(num_heads, num_heads, config.size("d_kv", 64)),
        hidden_act=read_activation(config, "dense_act_fn", activation),
        norm_eps=config.number("layer_norm_epsilon", 1e-6),
        attention_bias=False,
        mlp_bias=False,
        tie_word_embeddings=True,
    )


def _bias(config: Config, cfg: ModelConfig, side: str) -> RelativeBias:
    """All layers of a side use its first one's."""
    num_buckets = config.size("relative_attention_num_buckets", 32)
    max_distance = config.size("relative_attention_max_distance", 128)
    if not 4 <= num_buckets < 2 * max_distance <= _MAX_LENGTH:
        config.refuse("relative_attention_num_buckets must be from 4 to twice relative_attention_max_distance")
    name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return RelativeBias(name, cfg.heads.num_heads, num_buckets, max_distance, side == "encoder")


def _attention(cfg: ModelConfig, name: str, bias: RelativeBias | None) -> Attention:
    size = cfg.heads.qkv_sizes[0]
    return Attention(
        qkv_proj=Linear({f"{name}.{each}": size for each in "qkv"}, cfg.hidden_size),
        o_proj=Linear({f"{name}.o": cfg.hidden_size}, size),
        heads=cfg.heads,
        scale=1.0,
        relative_bias=bias,
    )


def _layer(config: Config, cfg: ModelConfig, name: str, mixer: Transform, ffn_number: int) -> PreNormLayer:
    ffn, is_gated = f"{name}.{ffn_number}", config.flag("is_gated_act", "gated-" in config.text("feed_forward_proj"))
    inputs = (f"{ffn}.DenseReluDense.{each}" for each in (("wi_0", "wi_1") if is_gated else ("wi",)))
    return PreNormLayer(
        mixer_norm=llama.norm(cfg, f"{name}.0.layer_norm"),
        mixer=mixer,
        ffn_norm=llama.norm(cfg, f"{ffn}.layer_norm"),
        ffn=MLP(
            up_proj=Linear(dict.fromkeys(inputs, cfg.intermediate_size), cfg.hidden_size),
            down_proj=Linear({f"{ffn}.DenseReluDense.wo": cfg.hidden_size}, cfg.intermediate_size),
            activation=cfg.hidden_act,
            gated=is_gated,
        ),
    )
