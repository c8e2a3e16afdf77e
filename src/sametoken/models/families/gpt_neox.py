"""GPT-NeoX and Pythia: rope on part of each head, and attention and MLP usually side by side."""

from dataclasses import replace

import numpy as np

from ...loader.config import Config
from ..config import read_activation
from ..layers import Embedding, Linear, ParallelLayer, PreNormLayer
from ..layers.rope import read_rope
from ..model import Model
from . import gpt2


def build(config: Config) -> Model:
    cfg = gpt2.read_config(config, 2048)
    older = {"rope_theta": config.get("rotary_emb_base"), "partial_rotary_factor": config.get("rotary_pct", 0.25)}
    rope, max_position_embeddings = read_rope(config.overridden(**older), cfg.heads.head_dim)
    cfg = replace(
        cfg,
        rope=rope,
        hidden_act=read_activation(config, "hidden_act", "gelu"),
        norm_eps=config.number("layer_norm_eps", 1e-5),
        attention_bias=config.flag("attention_bias", True),
    )
    layer_type = ParallelLayer if config.flag("use_parallel_residual", True) else PreNormLayer
    # Each head's query, key and value are stored side by side.
    row_order = np.arange(3 * cfg.hidden_size).reshape(-1, 3, cfg.heads.head_dim).transpose(1, 0, 2).ravel()
    layers = []
    for name in (f"layers.{index}" for index in range(cfg.num_hidden_layers)):
        mixer = gpt2.attention(cfg, f"{name}.attention", ["query_key_value"], "dense")
        layer = layer_type(
            mixer_norm=gpt2.norm(cfg, f"{name}.input_layernorm"),
            mixer=replace(mixer, qkv_proj=replace(mixer.qkv_proj, row_order=row_order)),
            ffn_norm=gpt2.norm(cfg, f"{name}.post_attention_layernorm"),
            ffn=gpt2.mlp(cfg, f"{name}.mlp.dense_h_to_4h", f"{name}.mlp.dense_4h_to_h"),
        )
        layers.append(layer)
    return Model(
        embed_tokens=Embedding("embed_in", cfg.vocab_size, cfg.hidden_size),
        lm_head=Linear.head("embed_out", cfg.vocab_size, cfg.hidden_size),
        layers=tuple(layers),
        norm=gpt2.norm(cfg, "final_layer_norm"),
        base_model_prefix="gpt_neox.",
        max_position_embeddings=max_position_embeddings,
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
    )
