"""Phi-3: Llama with its projections stored already stacked, and perhaps a window."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_sliding_layers, read_sliding_window
from ..model import Model
from . import llama


def build(config: Config) -> Model:
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its early names for LongRoPE
        config = config.overridden(rope_scaling={**scaling.values, "rope_type": "longrope"})
    cfg = llama.read_config(
        config.with_defaults(max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    )
    window, layers = read_sliding_window(config, None), []
    for index, is_sliding in enumerate(read_sliding_layers(config, [True] * cfg.num_hidden_layers)):
        attention, mlp = llama.attention(cfg, index), llama.mlp(cfg, index)
        qkv = {f"layers.{index}.self_attn.qkv_proj": sum(cfg.heads.qkv_sizes)}
        gate_up = {f"layers.{index}.mlp.gate_up_proj": 2 * cfg.intermediate_size}
        attention = replace(
            attention,
            qkv_proj=replace(attention.qkv_proj, out_features=qkv),
            sliding_window=window if is_sliding else None,
        )
        layers.append(
            llama.layer(cfg, index, attention, replace(mlp, up_proj=replace(mlp.up_proj, out_features=gate_up)))
        )
    return llama.model(cfg, layers)
