"""GPT-J: attention and MLP side by side after one norm, and rotary encoding on part of each head."""

from dataclasses import replace

from ...backends.interface import Rotary
from ...checkpoints.config import Config
from ..architecture import Architecture, Storage
from ..rotary import plain_frequencies
from . import gpt2

NAMES = replace(
    gpt2.NAMES,
    positions=None,
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    attention_out="attn.out_proj",
    mlp_norm=None,
    mlp_in=("mlp.fc_in",),
    mlp_out="mlp.fc_out",
)


def read(config: Config) -> Architecture:
    model = gpt2.read(config.with_defaults(n_positions=2048, tie_word_embeddings=False))
    width = config.size("rotary_dim", 64)
    if width % 2 or width > model.heads.width:
        config.refuse(f"rotary_dim must be even and at most {model.heads.width}, not {width}")
    rotary = Rotary(tuple(plain_frequencies(10000, width).tolist()))
    return replace(
        model,
        names=NAMES,
        storage=Storage(adjacent_rotary_pairs=True),
        layers=(replace(model.layers[0], rotary=rotary),) * len(model.layers),
        block="parallel",
        qkv_bias=False,
        attention_out_bias=False,
        head_bias=True,
    )
