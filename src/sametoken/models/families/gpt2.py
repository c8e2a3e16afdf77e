"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored transposed."""

import math
from dataclasses import replace

from ...backends.interface import Heads
from ...checkpoints.config import Config
from ..architecture import Architecture, Attention, Names, Storage, read_activation

NAMES = Names(
    base="transformer.",
    tokens="wte",
    positions="wpe",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    final_norm="ln_f",
)


def read(config: Config) -> Architecture:
    num_positions = config.size("n_positions", 1024)
    model = read_shape(
        config,
        width="n_embd",
        num_heads="n_head",
        num_layers="n_layer",
        mlp_width="n_inner",
        num_positions=num_positions,
    )
    scale = model.layers[0].scale if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    layers = tuple(Attention(scale=scale / (index + 1 if by_depth else 1)) for index in range(len(model.layers)))
    return replace(model, layers=layers)


def read_shape(
    config: Config,
    *,
    width: str = "hidden_size",
    num_heads: str = "num_attention_heads",
    num_layers: str = "num_hidden_layers",
    mlp_width: str,
    num_positions: int = 2048,
) -> Architecture:
    """GPT-2's layout, for the families that start from it. The strings are their keys for these sizes."""
    size, count = config.size(width), config.size(num_heads)
    if size % count:
        config.refuse(f"{num_heads} ({count}) does not divide {width} ({size})")
    return Architecture(
        names=NAMES,
        storage=Storage(transposed=True),
        vocab_size=config.size("vocab_size"),
        num_positions=num_positions,
        width=size,
        mlp_width=config.size(mlp_width, 4 * size),
        heads=Heads(count, count, size // count),
        layers=(Attention(scale=1 / math.sqrt(size // count)),) * config.size(num_layers),
        activation=read_activation(config, "activation_function", "gelu_new"),
        gated=False,
        layer_norm=True,
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        tied=config.flag("tie_word_embeddings", True),
    )
