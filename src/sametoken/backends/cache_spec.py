"""What each layer keeps in the cache: keys and values, which are grouped into pages, or a state of a fixed size."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..kernels.constants import PAGE_SIZE as PAGE_SIZE

MAX_LOGGED_TOKENS = 15
"""How many draft tokens a recurrent layer can run ahead of its state."""


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Heads:
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of a query and of a key
    latent_dim: int | None = None  # in latent attention, a key's first so many columns are also its value

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def queries_per_kv(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim, self.num_kv_heads * self.value_dim


@dataclass(frozen=True)
class AttentionSpec:
    """The keys and values of a sequence's own tokens: all of them, or the last `sliding_window`."""

    name: str  # unique in its model
    heads: Heads
    sliding_window: int | None = None


@dataclass(frozen=True)
class CrossAttentionSpec:
    """The keys and values of an encoder's output. Sequences with the same encoder input share them."""

    name: str
    heads: Heads
    encoder_length: int
    is_ragged: bool = False  # whether an input may be shorter than that


@dataclass(frozen=True)
class ConvStateSpec:
    """The last `kernel_size - 1` inputs of a causal convolution."""

    name: str
    num_channels: int
    kernel_size: int


@dataclass(frozen=True)
class MatrixStateSpec:
    """A matrix of [key_dim, value_dim] for each head. Consecutive heads share their queries and keys."""

    name: str
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.num_key_heads * self.key_dim, self.num_key_heads * self.key_dim, self.num_heads * self.value_dim


PagedSpec: TypeAlias = AttentionSpec | CrossAttentionSpec
StateSpec: TypeAlias = ConvStateSpec | MatrixStateSpec
CacheSpec: TypeAlias = PagedSpec | StateSpec


class CacheGroup(NamedTuple):
    """Layers that share a pool of pages. A page holds its tokens for every one of them."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None
    num_layers: int
    latent_dim: int | None = None  # as in `Heads`

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    def layer_bytes(self, item_bytes: int) -> int:
        """What one layer's keys and values take of a page. Values that are a part of their keys take nothing."""
        token_width = self.head_dim if self.latent_dim else self.head_dim + self.value_dim
        return PAGE_SIZE * self.num_kv_heads * token_width * item_bytes

    @property
    def window_pages(self) -> int | None:
        """The most pages that one token's window can touch."""
        return None if self.sliding_window is None else pages_for(self.sliding_window - 1) + 1


class CacheLocation(NamedTuple):
    group: int
    layer: int  # within the group's pages
    table: int  # among a span's page tables


class CacheLayout:
    """Groups the layers whose pages have the same shape and are freed at the same time.

    A sequence has a page table for each group, and then one for its encoder input. An encoder's pages come from the
    pool of the full-attention layers of their shape. The states of all recurrent layers lie together, in one *slot*.
    """

    def __init__(self, specs: Iterable[CacheSpec]) -> None:
        specs = list(specs)
        self.states = tuple(spec for spec in specs if isinstance(spec, StateSpec))
        paged = [spec for spec in specs if isinstance(spec, PagedSpec)]
        shapes = {spec: _alone(spec) for spec in paged}
        distinct = list(dict.fromkeys(shapes.values()))
        self._locations: dict[PagedSpec, CacheLocation] = {}
        num_layers = Counter[tuple[int, int]]()
        encoders: set[tuple[int, int, bool]] = set()
        for spec, shape in shapes.items():
            group = table = distinct.index(shape)
            if isinstance(spec, CrossAttentionSpec):
                table = len(distinct)
                encoders.add((group, spec.encoder_length, spec.is_ragged))
            self._locations[spec] = CacheLocation(group, num_layers[group, table], table)
            num_layers[group, table] += 1
        assert len(encoders) <= 1, "all cross-attention layers must have one shape"
        self.encoder_group: int | None = None
        self.encoder_length, self.has_ragged_encoder = 0, False
        if encoders:
            self.encoder_group, self.encoder_length, self.has_ragged_encoder = encoders.pop()
        self.groups = tuple(
            shape._replace(num_layers=max(num_layers[group, group], num_layers[group, len(distinct)]))
            for group, shape in enumerate(distinct)
        )

    def locate(self, spec: PagedSpec) -> CacheLocation:
        return self._locations[spec]

    def encoder_pages(self, group: int, length: int = 0) -> int:
        """How many of a group's pages one encoder input takes. The `length` counts only for a ragged encoder."""
        return (
            pages_for(length if self.has_ragged_encoder else self.encoder_length) if group == self.encoder_group else 0
        )


def _alone(spec: PagedSpec) -> CacheGroup:
    """The group that this layer would make by itself."""
    heads, window = spec.heads, spec.sliding_window if isinstance(spec, AttentionSpec) else None
    return CacheGroup(heads.num_kv_heads, heads.head_dim, window, 1, heads.latent_dim)
