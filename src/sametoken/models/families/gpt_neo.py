"""GPT-Neo: GPT-2 with unscaled attention that is local in some layers."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, Attention, Storage
from . import gpt2

NAMES = replace(
    gpt2.NAMES,
    qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
    attention_out="attn.attention.out_proj",
)


def read(config: Config) -> Architecture:
    model = gpt2.read_shape(
        config,
        width="hidden_size",
        num_heads="num_heads",
        num_layers="num_layers",
        mlp_width="intermediate_size",
        num_positions=config.size("max_position_embeddings", 2048),
    )
    kinds = {"global": Attention(scale=1), "local": Attention(scale=1, window=config.size("window_size", 256))}
    try:
        layers = tuple(kinds[kind] for run, repeats in config.items("attention_types") for kind in run * repeats)
    except (KeyError, TypeError, ValueError):
        layers = ()
    if len(layers) != len(model.layers):
        config.refuse("attention_types must give 'global' or 'local' for each layer")
    return replace(model, names=NAMES, storage=Storage(), layers=layers, qkv_bias=False)
