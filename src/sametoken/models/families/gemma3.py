"""Gemma 3's text model: Llama with more norms, and mostly local layers that have their own rotary base."""

import math
from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, Attention, Storage, read_activation, read_sliding_layers, read_window
from ..rotary import read_rotary
from . import llama

NAMES = replace(
    llama.NAMES,
    mlp_norm="pre_feedforward_layernorm",
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def read(config: Config) -> Architecture:
    for option in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.get(option):
            config.refuse(f"{option} is not supported")
    config = config.with_defaults(
        head_dim=256, num_key_value_heads=4, max_position_embeddings=131072, tie_word_embeddings=True, rope_theta=1e6
    )
    by_kind = config.section("rope_parameters")
    model = llama.read(config.overridden(rope_parameters=by_kind.get("full_attention")))
    local_config = config.overridden(
        rope_parameters=by_kind.get("sliding_attention"),
        rope_scaling=None,
        rope_theta=config.number("rope_local_base_freq", 1e4),
    )
    full = Attention(scale=1 / math.sqrt(config.size("query_pre_attn_scalar", 256)), rotary=model.layers[0].rotary)
    local = replace(full, rotary=read_rotary(local_config, model.heads.width)[0], window=read_window(config, 4096))
    period = config.size("sliding_window_pattern", 6)
    sliding = read_sliding_layers(config, [(index + 1) % period > 0 for index in range(len(model.layers))])
    return replace(
        model,
        names=NAMES,
        storage=Storage(norm_weights_less_one=True),
        layers=tuple(local if each else full for each in sliding),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=math.sqrt(model.width),
    )
