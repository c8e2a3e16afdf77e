"""What sets one decoder apart from another: its shape, and what its weights are called."""

from dataclasses import dataclass

from ..backends.interface import Activation, Heads, Rotary
from ..checkpoints.config import Config

MAX_POSITIONS = 2**24  # the last whole number before float32 skips some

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
class Attention:
    """The part of a layer that may differ from the next layer's."""

    scale: float
    rotary: Rotary | None = None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Names:
    """Module names in the checkpoint. Several names for one matrix are stacked in order."""

    base: str  # the prefix of all but the head, which some checkpoints leave out
    tokens: str
    positions: str | None = None
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # in a gated MLP, the gate first
    mlp_out: str
    final_norm: str
    head: str = "lm_head"
    transposed: bool = False  # the layers' matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: Names
    vocab_size: int
    num_positions: int
    width: int
    mlp_width: int
    heads: Heads
    layers: tuple[Attention, ...]
    activation: Activation
    gated: bool
    layer_norm: bool  # centred and with a bias; otherwise RMS norm
    norm_epsilon: float
    qkv_bias: bool
    attention_out_bias: bool
    mlp_bias: bool
    tied: bool


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default)
    if name not in _ACTIVATIONS:
        config.refuse(f"{key} {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_heads(config: Config, width: int, key: str) -> Heads:
    """Heads that divide the model's width among them and share no keys."""
    count = config.size(key)
    if width % count:
        config.refuse(f"{key} ({count}) does not divide the width ({width})")
    return Heads(count, count, width // count)
