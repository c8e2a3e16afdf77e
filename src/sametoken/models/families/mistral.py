"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture, read_window
from . import llama


def read(config: Config) -> Architecture:
    model = llama.read(config.with_defaults(num_key_value_heads=8, max_position_embeddings=131072))
    return replace(model, layers=tuple(replace(layer, window=read_window(config, 4096)) for layer in model.layers))
