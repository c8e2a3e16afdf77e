"""What a backend provides. Its duty is that a row's result never depends on the other rows of a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from .choice import Choice, Pick

NUMERICS_VERSION = 2
"""Raised by every change that alters a bit of any output."""

PAGE_SIZE = 16
"""The number of tokens whose keys and values one page of the cache holds."""


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


# Handles that only the backend that made them can read.
Tensor: TypeAlias = Any  # [rows, width], float32
Matrix: TypeAlias = Any  # [outputs, inputs]
Vector: TypeAlias = Any
Logits: TypeAlias = Any  # [rows that asked for them, vocabulary]
Cache: TypeAlias = Any  # pages of keys and values

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "square", "log10"]
"""`log10` takes anything below 1e-10 as 1e-10."""


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Vector | None = None


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when `centered`. A weight narrower than the row is applied to each head."""

    weight: Vector
    bias: Vector | None
    epsilon: float
    centered: bool


@dataclass(frozen=True)
class Rotary:
    """Turns each head's first `len(frequencies)` pairs (i, i + len(frequencies)) by position times frequency."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the turned pairs


@dataclass(frozen=True)
class Heads:
    num_queries: int
    num_kv: int
    width: int

    @property
    def group(self) -> int:
        """How many heads of queries read one head of keys and values."""
        return self.num_queries // self.num_kv

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.num_queries * self.width, self.num_kv * self.width, self.num_kv * self.width


@dataclass(frozen=True)
class Capacity:
    """The largest batch and cache that a forward pass must take."""

    num_rows: int
    num_sequences: int
    num_pages: int
    sequence_length: int
    source_length: int = 0  # the encoder's rows that each sequence attends to


class Limits(NamedTuple):
    """The best that the hardware does in loops that do nothing else."""

    bytes_per_second: float
    flops: float


class Span(NamedTuple):
    """One sequence's share of a ragged batch: its next tokens."""

    token_ids: Sequence[int]
    positions: Sequence[int]
    start: int  # the index of the first of them in the sequence; everything before it is in `pages`
    pages: Sequence[int]
    num_logits: int  # how many of the last tokens need logits
    source_pages: Sequence[int] = ()  # the keys and values of the encoder's rows


class RowOps(Protocol):
    """The operations that treat each row by itself."""

    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        """`activation(x)`, times `factor` if there is one."""

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]: ...


class Ops(RowOps, Protocol):
    """The operations of a decoder's pass. A tensor has one row for each token of the batch."""

    def embed_tokens(self, table: Matrix) -> Tensor: ...

    def embed_positions(self, table: Matrix) -> Tensor: ...

    def rotate(self, x: Tensor, head_width: int, rotary: Rotary) -> Tensor: ...

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: int, scale: float, window: int | None
    ) -> Tensor:
        """Write the keys and values to the layer's cache, then attend to the last `window` tokens of it, or to all."""

    def attend_source(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        """Attend to all that the layer has in the sequence's source pages."""

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        """Drop the rows that need no logits."""


class BlockOps(RowOps, Protocol):
    """The operations of a pass over one input of a fixed shape, such as a window of sound."""

    def table(self, matrix: Matrix) -> Tensor: ...

    def neighbours(self, x: Tensor, stride: int) -> Tensor:
        """Every `stride`th row, between the rows before and after it: a convolution's inputs. Zeros lie outside."""

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads, scale: float) -> Tensor: ...

    def store(self, keys: Tensor, values: Tensor, layer: int) -> None:
        """Write them to the layer's cache, in the pages that the pass was given."""


class BlockPass(Protocol):
    def __call__(self, values: NDArray[Any], pages: Sequence[int] = ()) -> NDArray[Any]:
        """A copy of the result, in float32."""


class Backend(Protocol):
    name: str
    """For fingerprints: all about the machine that the bits depend on."""
    memory_name: str
    max_weight_bytes: int

    def available_bytes(self) -> int: ...

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: Matrix | None = None, bits: int | None = None
    ) -> Matrix:
        """Copy [outputs, inputs] arrays into one matrix, stacked along the outputs.

        With 8 or 4 `bits` it is quantised, and so are the inputs of products with it. With 32, neither is rounded.
        It may take the memory of the matrix that it replaces, which has the same shape and bits.
        """

    def load_vector(self, values: NDArray[Any], replacing: Vector | None = None) -> Vector: ...

    def read_weight(self, weight: Matrix | Vector) -> NDArray[Any]:
        """A copy of the values that were loaded."""

    def digest(self, weight: Matrix | Vector) -> bytes:
        """A hash of a weight's contents that is the same wherever this backend runs."""

    def page_bytes(self, num_layers: int, heads: Heads) -> int: ...

    def new_cache(self, num_layers: int, heads: Heads, num_pages: int) -> Cache: ...

    def prepare(
        self, forward: Callable[[Ops], Tensor], cache: Cache, capacity: Capacity
    ) -> Callable[[Sequence[Span]], Logits]:
        """The pass may return before it has ended. Its logits are valid until its next call."""

    def prepare_block(
        self, forward: Callable[[BlockOps, Tensor], Tensor], shape: tuple[int, int], cache: Cache | None = None
    ) -> BlockPass: ...

    def seconds_taken(self, logits: Logits) -> float | None:
        """By the pass that returned them, or None while it runs."""

    def read_logits(self, logits: Logits, row: int) -> NDArray[Any]:
        """A float32 copy of one row."""

    def choose(self, logits: Logits, choices: Sequence[Choice]) -> list[Pick]: ...

    def measure_limits(self) -> Limits: ...

    def close(self) -> None: ...
