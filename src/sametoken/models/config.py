"""The settings that most families share, under the names that transformers gives them."""

from dataclasses import dataclass

from ..backends.cache_spec import Heads
from ..backends.ops import Activation, Rope
from ..loader.config import Config

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What a family has read from config.json, and builds its modules from."""

    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    heads: Heads
    hidden_act: Activation
    norm_eps: float
    rope: Rope | None = None
    attention_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default)
    if name not in _ACTIVATIONS:
        config.refuse(f"{key} {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_sliding_window(config: Config, default: int | None) -> int | None:
    """A missing `sliding_window` is the default one; a null is none."""
    return None if config.values.get("sliding_window", default) is None else config.size("sliding_window", default)


def read_sliding_layers(config: Config, default: list[bool]) -> list[bool]:
    """Which layers have a window, from `layer_types` if it is there."""
    kinds = config.items("layer_types")
    if kinds and (len(kinds) != len(default) or any(k not in ("full_attention", "sliding_attention") for k in kinds)):
        config.refuse("layer_types must give 'full_attention' or 'sliding_attention' for each layer")
    return [kind == "sliding_attention" for kind in kinds] or default
