"""Granite 3: Llama with four constant multipliers, dense or with experts."""

from collections.abc import Callable
from dataclasses import replace

from ...backends.ops import Routing
from ...loader.config import Config
from ..config import ModelConfig, read_experts
from ..layers import Attention, Experts, Linear, MoE, Scale, Transform
from ..model import Model
from . import llama

_STORED_EXPERTS = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("router.layer.", "router."),
)


def build(config: Config) -> Model:
    cfg = llama.read_config(config)
    return model(config, cfg, lambda index: (attention(config, cfg, index), llama.mlp(cfg, index)))


def build_moe(config: Config) -> Model:
    cfg = llama.read_config(config)
    return model(config, cfg, lambda index: (attention(config, cfg, index), moe(config, cfg, index)))


def attention(config: Config, cfg: ModelConfig, index: int) -> Attention:
    return replace(llama.attention(cfg, index), scale=config.positive("attention_multiplier", 1))


def moe(config: Config, cfg: ModelConfig, index: int) -> MoE:
    name, (num_experts, top_k) = f"layers.{index}.block_sparse_moe", read_experts(config, 8, 2)
    return MoE(
        router=Linear.exact({f"{name}.router": num_experts}, cfg.hidden_size),
        routing=Routing(top_k),
        experts=Experts(f"{name}.experts", num_experts, cfg.hidden_size, cfg.intermediate_size, cfg.hidden_act),
    )


def model(config: Config, cfg: ModelConfig, parts: Callable[[int], tuple[Transform, Transform]]) -> Model:
    """`parts` gives each layer's mixer and feed-forward part."""
    multiplier = config.number("residual_multiplier", 1)
    layers = (
        replace(llama.layer(cfg, index, *parts(index)), residual_multiplier=multiplier)
        for index in range(cfg.num_hidden_layers)
    )
    return replace(
        llama.model(cfg, layers),
        embedding_scale=config.number("embedding_multiplier", 1),
        logits_transform=Scale(1 / config.positive("logits_scaling", 1)),
        renames=_STORED_EXPERTS,
    )
