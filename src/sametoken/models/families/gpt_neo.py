"""GPT-Neo: GPT-2 with unscaled attention that is local in some layers."""

from dataclasses import replace

from ...loader.config import Config
from ..model import Model
from . import gpt2


def build(config: Config) -> Model:
    num_positions = config.size("max_position_embeddings", 2048)
    cfg = gpt2.read_config(config, num_positions, num_heads="num_heads", num_layers="num_layers")
    window_by_type = {"global": None, "local": config.size("window_size", 256)}
    try:
        windows = [window_by_type[kind] for run, repeats in config.items("attention_types") for kind in run * repeats]
    except (KeyError, TypeError, ValueError):
        windows = []
    if len(windows) != cfg.num_hidden_layers:
        config.refuse("attention_types must give 'global' or 'local' for each layer")
    layers = []
    for index, window in enumerate(windows):
        mixer = gpt2.attention(cfg, f"h.{index}.attn.attention", gpt2.QKV, "out_proj")
        mixer = replace(mixer, qkv_proj=replace(mixer.qkv_proj, bias=False), scale=1, sliding_window=window)
        layers.append(gpt2.layer(cfg, index, mixer, gpt2.mlp(cfg, f"h.{index}.mlp.c_fc", f"h.{index}.mlp.c_proj")))
    return gpt2.model(cfg, layers)
