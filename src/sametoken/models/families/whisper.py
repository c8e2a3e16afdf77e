"""Whisper: OPT's decoder with cross-attention, behind an encoder of sound. Keys have no bias."""

from dataclasses import replace

from ...backends.interface import Heads
from ...checkpoints.config import Config
from ..architecture import Architecture, AudioEncoder, Storage, read_activation
from . import gpt2, opt

NAMES = replace(
    opt.NAMES,
    final_norm="decoder.layer_norm",
    head="proj_out",
    projections=None,
    cross_attention=(
        "encoder_attn_layer_norm",
        *(f"encoder_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    ),
)


def read(config: Config) -> Architecture:
    model = gpt2.read_shape(
        config,
        width="d_model",
        num_heads="decoder_attention_heads",
        num_layers="decoder_layers",
        mlp_width="decoder_ffn_dim",
        num_positions=config.size("max_target_positions", 448),
    )
    num_heads = config.size("encoder_attention_heads")
    if model.width % num_heads:
        config.refuse(f"encoder_attention_heads ({num_heads}) does not divide d_model ({model.width})")
    encoder = AudioEncoder(
        prefix="encoder.",
        convolutions=("conv1", "conv2"),
        positions="embed_positions",
        layers="layers",
        final_norm="layer_norm",
        num_bands=config.size("num_mel_bins", 80),
        length=config.size("max_source_positions", 1500),
        num_layers=config.size("encoder_layers"),
        heads=Heads(num_heads, num_heads, model.width // num_heads),
        mlp_width=config.size("encoder_ffn_dim"),
    )
    return replace(
        model,
        names=NAMES,
        storage=Storage(absent_zeros=(".k_proj.bias",)),
        activation=read_activation(config, "activation_function", "gelu"),
        encoder=encoder,
    )
