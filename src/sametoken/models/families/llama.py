"""Llama 1 to 3, TinyLlama, SmolLM and others of their layout."""

import math

from ...backends.interface import Heads
from ...checkpoints.config import Config
from ..architecture import Architecture, Attention, Names, read_activation
from ..rotary import read_rotary

NAMES = Names(
    base="model.",
    tokens="embed_tokens",
    layers="layers",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    final_norm="norm",
)


def read(config: Config) -> Architecture:
    width, num_queries = config.size("hidden_size"), config.size("num_attention_heads")
    heads = Heads(
        num_queries, config.size("num_key_value_heads", num_queries), config.size("head_dim", width // num_queries)
    )
    if heads.num_queries % heads.num_kv:
        config.refuse(f"num_key_value_heads ({heads.num_kv}) does not divide num_attention_heads ({num_queries})")
    rotary, num_positions = read_rotary(config, heads.width)
    return Architecture(
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        num_positions=num_positions,
        width=width,
        mlp_width=config.size("intermediate_size"),
        heads=heads,
        layers=(Attention(scale=1 / math.sqrt(heads.width), rotary=rotary),) * config.size("num_hidden_layers"),
        activation=read_activation(config, "hidden_act", "silu"),
        gated=True,
        layer_norm=False,
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        qkv_bias=config.flag("attention_bias", False),
        attention_out_bias=config.flag("attention_bias", False),
        mlp_bias=config.flag("mlp_bias", False),
        tied=config.flag("tie_word_embeddings", False),
    )
