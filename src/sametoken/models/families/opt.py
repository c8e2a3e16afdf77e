"""OPT: GPT-2 with ReLU. The 350m model has narrower embeddings, and each norm after its residual."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_activation
from ..layers import Embedding, Linear
from ..model import Model
from . import bart, gpt2


def build(config: Config) -> Model:
    if not config.flag("layer_norm_elementwise_affine", True):
        config.refuse("layer_norm_elementwise_affine=false is not supported")
    cfg = gpt2.read_config(config, config.size("max_position_embeddings", 2048), intermediate_size="ffn_dim")
    has_bias, activation = config.flag("enable_bias", True), read_activation(config, "activation_function", "relu")
    cfg = replace(cfg, hidden_act=activation, attention_bias=has_bias, mlp_bias=has_bias)
    is_pre_norm, size = config.flag("do_layer_norm_before", True), cfg.hidden_size
    layers = tuple(
        bart.layer(cfg, name, gpt2.attention(cfg, f"{name}.self_attn", gpt2.QKV, "out_proj"), is_pre_norm=is_pre_norm)
        for name in (f"decoder.layers.{index}" for index in range(cfg.num_hidden_layers))
    )
    embedding_dim = config.size("word_embed_proj_dim", size)
    has_final_norm = is_pre_norm and not config.flag("_remove_final_layer_norm", False)
    return Model(
        embed_tokens=Embedding("decoder.embed_tokens", cfg.vocab_size, embedding_dim),
        lm_head=Linear.head("lm_head", cfg.vocab_size, embedding_dim),
        project_in=Linear({"decoder.project_in": size}, embedding_dim) if embedding_dim != size else None,
        embed_positions=Embedding(
            "decoder.embed_positions", cfg.max_position_embeddings, size, index="positions", num_unused=2
        ),
        layers=layers,
        norm=gpt2.norm(cfg, "decoder.final_layer_norm") if has_final_norm else None,
        project_out=Linear({"decoder.project_out": embedding_dim}, size) if embedding_dim != size else None,
        base_model_prefix="model.",
        max_position_embeddings=cfg.max_position_embeddings,
        tie_word_embeddings=cfg.tie_word_embeddings,
    )
