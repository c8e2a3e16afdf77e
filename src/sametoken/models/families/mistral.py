"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_sliding_layers, read_sliding_window
from ..model import Model
from . import llama


def build(config: Config) -> Model:
    cfg = llama.read_config(config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072))
    window, layers = read_sliding_window(config, 4096), []
    for index, is_sliding in enumerate(read_sliding_layers(config, [True] * cfg.num_hidden_layers)):
        attention = replace(llama.attention(cfg, index), sliding_window=window if is_sliding else None)
        layers.append(llama.layer(cfg, index, attention))
    return llama.model(cfg, layers)
