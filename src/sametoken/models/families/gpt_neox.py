"""GPT-NeoX and Pythia: rotary encoding on part of each head, and attention and MLP usually side by side."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, Names, Storage, read_activation
from ..rotary import read_rotary
from . import gpt2

NAMES = Names(
    base="gpt_neox.",
    tokens="embed_in",
    layers="layers",
    attention_norm="input_layernorm",
    qkv=("attention.query_key_value",),
    attention_out="attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
    final_norm="final_layer_norm",
    head="embed_out",
)


def read(config: Config) -> Architecture:
    model = gpt2.read_shape(config, mlp_width="intermediate_size")
    older = {"rope_theta": config.get("rotary_emb_base"), "partial_rotary_factor": config.get("rotary_pct", 0.25)}
    rotary, num_positions = read_rotary(config.overridden(**older), model.heads.width)
    return replace(
        model,
        names=NAMES,
        storage=Storage(qkv_by_head=True),
        num_positions=num_positions,
        layers=tuple(replace(layer, rotary=rotary) for layer in model.layers),
        block="parallel" if config.flag("use_parallel_residual", True) else "norm first",
        activation=read_activation(config, "hidden_act", "gelu"),
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        qkv_bias=config.flag("attention_bias", True),
        attention_out_bias=config.flag("attention_bias", True),
        tied=config.flag("tie_word_embeddings", False),
    )
