"""What the lowering asks of a device: memory, and its own schedules for products and attention."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from numpy.typing import DTypeLike

from . import ops
from .batch import QueryTiles, SlotMapping
from .cache_spec import Heads
from .interface import Weights
from .steps import Array, Count, Step, Strided

if TYPE_CHECKING:
    from .matrices.matrix import Stack
    from .pages import Pages

View: TypeAlias = Callable[[ops.Tensor], Strided]


class OpLowering(Protocol):
    """An op that takes several steps, which share a workspace."""

    workspace_floats: int

    def steps(self, view: View, workspace: Array) -> Iterator[Step]: ...


class SortedPairs(NamedTuple):
    """The *pairs* of a row and an expert that it chose, sorted by expert."""

    num_pairs: Count
    blocks: Array  # [block]: an expert, and the first and the end of a run of its pairs
    num_tasks: Count  # `tasks_per_block` for each block


class ExpertProduct(Protocol):
    """Multiplies each pair's row by its expert's share of a stack."""

    staging_floats: int
    tasks_per_block: int

    def steps(self, x: Strided, rows: Array, pairs: SortedPairs, staged: Array, y: Strided) -> Iterator[Step]:
        """`rows` names each pair's row of `x`."""


class Attention(NamedTuple):
    """The operands of one layer's attention."""

    queries: Strided
    y: Strided
    pages: "Pages"
    layer: int
    slots: SlotMapping
    tiles: QueryTiles
    length: int  # of the longest sequence
    scale: float
    softcap: float | None = None
    sinks: Array | None = None
    bias: tuple[Array, int, Array] | None = None  # a `RelativeBias`'s table and reach, and each row's own index


class Target(Protocol):
    num_threads: int
    """How many tasks keep it busy."""
    query_tile: int
    """The most queries that its attention takes in one task."""
    pairs_per_block: int
    """The most rows that an expert's product takes in one task."""

    def allocate(self, count: int, dtype: DTypeLike) -> Array:
        """Zeros."""

    def copy(self, source: Array, target: Array) -> None: ...

    def linear(self, op: ops.FusedLinear, weights: Weights, max_rows: int) -> OpLowering: ...

    def head_linear(self, op: ops.HeadLinear, weights: Weights, max_rows: int) -> OpLowering: ...

    def expert_product(self, op: ops.Experts, stack: "Stack", width: int, max_pairs: int) -> ExpertProduct:
        """Each expert has `width` outputs."""

    def attention_workspace_floats(self, heads: Heads, max_rows: int, length: int, *, is_encoder: bool) -> int: ...

    def attention_steps(self, operands: Attention, workspace: Array | None) -> Iterator[Step]: ...
