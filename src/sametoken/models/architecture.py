"""What sets one decoder apart from another: its shape, and what its weights are called."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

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
    mlp_norm: str | None  # None: the MLP reads the attention's norm
    mlp_in: tuple[str, ...]  # in a gated MLP, the gate first
    mlp_out: str
    final_norm: str | None
    head: str = "lm_head"
    # Modules that few families have
    head_norms: tuple[str, str] | None = None  # on each head of the queries, and of the keys
    output_norms: tuple[str, str] | None = None  # on the attention's output, and on the MLP's
    projections: tuple[str, str] | None = None  # from the embedding's width to the model's, and back
    cross_attention: tuple[str, ...] = ()  # its norm, queries, keys, values and output


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Quirks of how weights are stored. Loading undoes them, so the decoder never sees one."""

    transposed: bool = False  # the layers' matrices are [inputs, outputs]
    qkv_by_head: bool = False  # each head's query, key and value are adjacent
    adjacent_rotary_pairs: bool = False  # a rotary pair is (2i, 2i + 1)
    num_unused_positions: int = 0  # at the start of the position table
    norm_weights_less_one: bool = False
    absent_zeros: tuple[str, ...] = ()  # how the names end of tensors that are zero, and not stored


@dataclass(frozen=True, kw_only=True)
class AudioEncoder:
    """Two convolutions over log-mel frames, the second of stride 2, then layers in which every row sees all."""

    prefix: str
    convolutions: tuple[str, str]
    positions: str
    layers: str
    final_norm: str
    num_bands: int
    length: int  # in rows, of two frames each
    num_layers: int
    heads: Heads
    mlp_width: int


@dataclass(frozen=True, kw_only=True)
class Architecture:
    names: Names
    storage: Storage = Storage()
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
    head_bias: bool = False
    tied: bool
    embedding_width: int | None = None  # when it is not `width`
    embedding_scale: float = 1.0
    # The attention and the MLP run one after the other, each after its norm or each before it, or side by side.
    block: Literal["norm first", "norm last", "parallel"] = "norm first"
    encoder: AudioEncoder | None = None

    @property
    def source_length(self) -> int:
        return self.encoder.length if self.encoder else 0


def essentials(value: Any) -> Any:
    """For fingerprints. Fields at their defaults are left out, so that adding one keeps stored jobs resumable."""
    if not is_dataclass(value):
        return list(map(essentials, value)) if isinstance(value, tuple) else value
    values = ((field, getattr(value, field.name)) for field in fields(value))
    return sorted((field.name, essentials(each)) for field, each in values if each != field.default)


def read_activation(config: Config, key: str, default: str) -> Activation:
    name = config.text(key, default)
    if name not in _ACTIVATIONS:
        config.refuse(f"{key} {name!r} is not supported. These are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def read_window(config: Config, default: int | None) -> int | None:
    """A missing `sliding_window` is the default one; a null is none."""
    return None if config.values.get("sliding_window", default) is None else config.size("sliding_window", default)


def read_sliding_layers(config: Config, default: list[bool]) -> list[bool]:
    """Which layers have a window, from `layer_types` if it is there."""
    kinds = config.items("layer_types")
    if kinds and (len(kinds) != len(default) or any(k not in ("full_attention", "sliding_attention") for k in kinds)):
        config.refuse("layer_types must give 'full_attention' or 'sliding_attention' for each layer")
    return [kind == "sliding_attention" for kind in kinds] or default
