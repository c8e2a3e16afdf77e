"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored transposed."""

import math

from ...checkpoints.config import Config
from ..architecture import Architecture, Attention, Names, read_activation, read_heads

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
    transposed=True,
)


def read(config: Config) -> Architecture:
    width = config.size("n_embd")
    heads = read_heads(config, width, "n_head")
    scale = 1 / math.sqrt(heads.width) if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    return Architecture(
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        num_positions=config.size("n_positions", 1024),
        width=width,
        mlp_width=config.size("n_inner", 4 * width),
        heads=heads,
        layers=tuple(Attention(scale=scale / (i + 1 if by_depth else 1)) for i in range(config.size("n_layer"))),
        activation=read_activation(config, "activation_function", "gelu_new"),
        gated=False,
        layer_norm=True,
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        tied=config.flag("tie_word_embeddings", True),
    )
