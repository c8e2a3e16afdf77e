"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...checkpoints.config import Config
from ..architecture import Architecture
from . import llama


def read(config: Config) -> Architecture:
    model = llama.read(config)
    # A missing window is the default one; a null is none.
    window = None if config.values.get("sliding_window", 4096) is None else config.size("sliding_window", 4096)
    return replace(model, layers=tuple(replace(layer, window=window) for layer in model.layers))
