"""GPT-J: attention and MLP side by side after one norm, and rope on part of each head."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...backends.cache_spec import Heads
from ...backends.ops import Rope
from ...loader.config import Config
from ..layers import ParallelLayer
from ..layers.rope import plain_frequencies
from ..model import Model
from . import gpt2


def build(config: Config) -> Model:
    config = config.with_defaults(n_positions=2048, tie_word_embeddings=False)
    cfg = gpt2.read_config(config, config.size("n_positions", 1024), **gpt2.KEYS)
    rotary_dim = config.size("rotary_dim", 64)
    if rotary_dim % 2 or rotary_dim > cfg.heads.head_dim:
        config.refuse(f"rotary_dim must be even and at most {cfg.heads.head_dim}, not {rotary_dim}")
    cfg = replace(cfg, rope=Rope(tuple(plain_frequencies(10000, rotary_dim).tolist())), attention_bias=False)
    row_order, layers = _separated_pairs(cfg.heads, rotary_dim), []
    for name in (f"h.{index}" for index in range(cfg.num_hidden_layers)):
        mixer = gpt2.attention(cfg, f"{name}.attn", gpt2.QKV, "out_proj")
        mixer = replace(
            mixer, qkv_proj=replace(mixer.qkv_proj, row_order=row_order), scale=gpt2.read_scale(config, cfg)
        )
        ffn = gpt2.mlp(cfg, f"{name}.mlp.fc_in", f"{name}.mlp.fc_out")
        layers.append(ParallelLayer(mixer_norm=gpt2.norm(cfg, f"{name}.ln_1"), mixer=mixer, ffn=ffn))
    model = gpt2.model(cfg, layers)
    return replace(model, embed_positions=None, lm_head=replace(model.lm_head, bias=True))


def _separated_pairs(heads: Heads, rotary_dim: int) -> NDArray[np.intp]:
    """GPT-J rotates the pairs (2i, 2i + 1). This order of queries and keys makes them (i, i + rotary_dim / 2)."""
    rows = np.arange(sum(heads.qkv_sizes)).reshape(-1, heads.head_dim)
    rotated = rows[: -heads.num_kv_heads, :rotary_dim]
    rotated[:] = np.concatenate([rotated[:, 0::2], rotated[:, 1::2]], axis=1)
    return rows.ravel()
