"""OPT: GPT-2 with ReLU. The 350m model has narrower embeddings, and each norm after its block."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, Names, Storage, read_activation
from . import gpt2

NAMES = Names(
    base="model.",
    tokens="decoder.embed_tokens",
    positions="decoder.embed_positions",
    layers="decoder.layers",
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
    final_norm="decoder.final_layer_norm",
    projections=("decoder.project_in", "decoder.project_out"),
)


def read(config: Config) -> Architecture:
    if not config.flag("layer_norm_elementwise_affine", True):
        config.refuse("layer_norm_elementwise_affine=false is not supported")
    model = gpt2.read_shape(config, mlp_width="ffn_dim", num_positions=config.size("max_position_embeddings", 2048))
    embedding_width = config.size("word_embed_proj_dim", model.width)
    norm_first, has_bias = config.flag("do_layer_norm_before", True), config.flag("enable_bias", True)
    names = replace(
        NAMES,
        final_norm=NAMES.final_norm if norm_first and not config.flag("_remove_final_layer_norm", False) else None,
        projections=NAMES.projections if embedding_width != model.width else None,
    )
    return replace(
        model,
        names=names,
        storage=Storage(num_unused_positions=2),
        embedding_width=embedding_width,
        block="norm first" if norm_first else "norm last",
        activation=read_activation(config, "activation_function", "relu"),
        qkv_bias=has_bias,
        attention_out_bias=has_bias,
        mlp_bias=has_bias,
    )
