"""LFM2: gated short convolutions, with attention in some layers. In `lfm2_moe`, all but the first have experts."""

from collections.abc import Callable
from dataclasses import replace

from ...backends.ops import Routing
from ...loader.config import Config
from ..config import ModelConfig, read_attention_layers, read_experts
from ..layers import MLP, Attention, CausalConv, Experts, Linear, MoE, PreNormLayer, ShortConv, Transform
from ..model import Model
from . import llama

_PROJECTIONS = ("w1", "w3", "w2")


def build(config: Config) -> Model:
    size = config.size("block_ff_dim", config.get("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        size, multiple = 2 * size // 3, config.size("block_multiple_of", 256)
        if config.values.get("block_ffn_dim_multiplier", 1) is not None:
            size = -(-int(config.positive("block_ffn_dim_multiplier", 1) * size) // multiple) * multiple
    cfg = _read_config(config.overridden(intermediate_size=size))
    return _model(config, cfg, lambda index: _mlp(cfg, index))


def build_moe(config: Config) -> Model:
    cfg, num_dense = _read_config(config), config.number("num_dense_layers", 2)
    return _model(config, cfg, lambda index: _mlp(cfg, index) if index < num_dense else _moe(config, cfg, index))


def _read_config(config: Config) -> ModelConfig:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=128000, rope_theta=1e6)
    is_tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    return llama.read_config(
        config.overridden(rms_norm_eps=config.number("norm_eps", 1e-5), tie_word_embeddings=is_tied)
    )


def _model(config: Config, cfg: ModelConfig, ffn: Callable[[int], Transform]) -> Model:
    listed = range(cfg.num_hidden_layers) if config.get("full_attn_idxs") is None else config.items("full_attn_idxs")
    by_default = [index in listed for index in range(cfg.num_hidden_layers)]
    layers = (
        PreNormLayer(
            mixer_norm=llama.norm(cfg, f"layers.{index}.operator_norm"),
            mixer=_attention(cfg, index) if attends else _short_conv(config, cfg, index),
            ffn_norm=llama.norm(cfg, f"layers.{index}.ffn_norm"),
            ffn=ffn(index),
        )
        for index, attends in enumerate(read_attention_layers(config, by_default, "conv"))
    )
    return replace(llama.model(cfg, layers), norm=llama.norm(cfg, "embedding_norm"))


def _attention(cfg: ModelConfig, index: int) -> Attention:
    name, attention = f"layers.{index}.self_attn", llama.attention(cfg, index)
    q_norm, k_norm = (llama.norm(cfg, f"{name}.{each}_layernorm", cfg.heads.head_dim) for each in "qk")
    o_proj = replace(attention.o_proj, out_features={f"{name}.out_proj": cfg.hidden_size})
    return replace(attention, q_norm=q_norm, k_norm=k_norm, o_proj=o_proj)


def _short_conv(config: Config, cfg: ModelConfig, index: int) -> ShortConv:
    name, size, bias = f"layers.{index}.conv", cfg.hidden_size, config.flag("conv_bias", False)
    return ShortConv(
        in_proj=Linear({f"{name}.in_proj": 3 * size}, size, bias=bias),
        conv=CausalConv(f"{name}.conv", size, config.size("conv_L_cache", 3), bias),
        out_proj=Linear({f"{name}.out_proj": size}, size, bias=bias),
    )


def _mlp(cfg: ModelConfig, index: int) -> MLP:
    return llama.mlp(cfg, index, "feed_forward", _PROJECTIONS)


def _moe(config: Config, cfg: ModelConfig, index: int) -> MoE:
    name, (num_experts, top_k) = f"layers.{index}.feed_forward", read_experts(config, 32, 4)
    sizes = (num_experts, cfg.hidden_size, config.size("moe_intermediate_size", 1792))
    return MoE(
        router=Linear.exact({f"{name}.gate": num_experts}, cfg.hidden_size),
        routing=Routing(
            top_k, "sigmoid", config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1)
        ),
        choice_bias=f"{name}.expert_bias" if config.flag("use_expert_bias", True) else None,
        experts=Experts(f"{name}.experts", *sizes, cfg.hidden_act, projections=_PROJECTIONS),
    )
