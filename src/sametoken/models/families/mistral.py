"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, read_sliding_layers, read_window
from . import llama


def read(config: Config) -> Architecture:
    model = llama.read(config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072))
    window, sliding = read_window(config, 4096), read_sliding_layers(config, [True] * len(model.layers))
    return replace(model, layers=tuple(replace(model.layers[0], window=window if each else None) for each in sliding))
