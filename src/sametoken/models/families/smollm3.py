"""SmolLM3: Llama with no position encoding in some layers, which may have a window instead."""

from dataclasses import replace

from ...loader.config import Config
from ..config import read_sliding_layers, read_sliding_window
from ..model import Model
from . import llama


def build(config: Config) -> Model:
    config = config.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32768, rope_theta=2e6, tie_word_embeddings=True
    )
    cfg = llama.read_config(config)
    rotated = _read_rotated_layers(config, cfg.num_hidden_layers)
    window = read_sliding_window(config, None)
    # As in transformers' masks, `use_sliding_window` only decides what a missing `layer_types` means.
    use_window = config.flag("use_sliding_window", False) and window is not None
    sliding = read_sliding_layers(config, [use_window and not has_rope for has_rope in rotated])
    if window is None and any(sliding):
        config.refuse("layer_types has 'sliding_attention', but sliding_window is missing")
    layers = []
    for index in range(cfg.num_hidden_layers):
        attention = replace(
            llama.attention(cfg, index),
            rope=cfg.rope if rotated[index] else None,
            sliding_window=window if sliding[index] else None,
        )
        layers.append(llama.layer(cfg, index, attention))
    return llama.model(cfg, layers)


def _read_rotated_layers(config: Config, num_layers: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does have rope. It may outlast the layers."""
    marks = config.items("no_rope_layers")
    if not marks:
        interval = config.size("no_rope_layer_interval", 4)
        return [(index + 1) % interval != 0 for index in range(num_layers)]
    if len(marks) < num_layers or any(mark not in (0, 1) for mark in marks):
        config.refuse("no_rope_layers must give 0 or 1 for each layer")
    return [bool(mark) for mark in marks[:num_layers]]
