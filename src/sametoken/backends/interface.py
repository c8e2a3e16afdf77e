"""What a backend provides. Its duty is that a row's result never depends on the other rows of a batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from ..kernels.constants import NO_SLOT as NO_SLOT
from ..utils.disk_entry import Bytes, Entry
from .cache_spec import CacheGroup, CacheLayout, StateSpec
from .graph import Graph
from .ops import Param
from .sampling import PendingToken, SampledToken, SamplingMetadata

NUMERICS_VERSION = 2
"""Part of every fingerprint. Released bits are frozen, so new arithmetic comes under a new model type or option."""

DeviceWeight: TypeAlias = Any
"""A loaded vector or matrix, which only the kind of backend that made it can read."""

Weights: TypeAlias = Mapping[Param, DeviceWeight]


@dataclass(frozen=True)
class KVCache:
    """For each group of the layout, its number of pages and the backend's memory for them. The same for states."""

    layout: CacheLayout
    num_pages: tuple[int, ...]
    storage: tuple[Any, ...]
    num_slots: int = 0
    states: Any = None

    @classmethod
    def allocate(
        cls, backend: "Backend", layout: CacheLayout, num_pages: Sequence[int], num_slots: int = 0
    ) -> "KVCache":
        storage = (backend.allocate_pages(*each) for each in zip(layout.groups, num_pages, strict=True))
        states = backend.allocate_states(layout.states, num_slots) if layout.states else None
        return cls(layout, tuple(num_pages), tuple(storage), num_slots, states)


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a forward pass must take."""

    num_rows: int
    num_sequences: int
    sequence_length: int


class Limits(NamedTuple):
    """The best that the hardware does in loops that do nothing else."""

    bytes_per_second: float
    flops: float
    integer_ops: float | None = None  # with bytes, where the backend has such products


class StateSpan(NamedTuple):
    """How the recurrent layers go through a span.

    A sequence's state stops at its last committed token. The small inputs of the draft tokens after that go to a *log*,
    and the next pass replays those that were accepted. So a rejection undoes nothing, and a draft copies no state.
    """

    source: int  # the slot of the state to start from, or NO_SLOT for zeros
    log: int  # the slot whose log is read and written
    num_replayed: int  # logged tokens between that state and the span's first
    targets: Sequence[int]
    """Where the state goes after each token, the replayed ones first. Any later tokens are drafts, and are logged."""


class Rows(NamedTuple):
    """Rows of a table from `allocate_rows`, which carries any output of one pass to the input of another."""

    table: Any
    indices: Sequence[int]  # a list, or a range with step 1


class Span(NamedTuple):
    """One sequence's share of a ragged batch: its next tokens."""

    token_ids: Sequence[int]
    positions: Sequence[int]
    start: int  # the index of the first of them in the sequence; those before it are in the cache
    page_tables: Sequence[Sequence[int]]  # one for each cache group
    num_logits: int  # how many of the last tokens need logits
    encoder_pages: Sequence[int] = ()
    state: StateSpan | None = None  # for a model with recurrent layers
    inputs: NDArray[Any] | Rows | None = None  # a row for each token, for a graph that has an input
    encoder_length: int = 0  # of its input, if the encoder is ragged


class PassResult(Protocol):
    """The outputs of a forward pass. They are valid until its next call."""

    is_queued: bool
    """Whether the pass starts only when a result is needed. Each wait then costs more than many rows of sampling."""

    def start(self) -> None:
        """Start what is queued, and do not wait for it."""

    def seconds(self) -> float | None:
        """How long the pass took, or None until it has ended. 0 if that cannot be known."""

    def prefetch(self, output: str, rows: Iterable[int]) -> None:
        """These will be read, so they should come back with the next results."""

    def read(self, output: str, row: int | slice) -> NDArray[Any]:
        """A float32 copy."""

    def keep(self, output: str, target: Rows) -> None:
        """Copy its first rows to a table, without leaving the device."""

    def sample(self, metadata: Sequence[SamplingMetadata]) -> list[SampledToken]:
        """From the output called "logits"."""

    def sample_later(self, metadata: Sequence[SamplingMetadata], vocab_size: int) -> list[PendingToken]:
        """The same without a wait, if it `is_queued`. The passes that read the tokens have `vocab_size` ids or more."""


class BatchPass(Protocol):
    def __call__(self, spans: Sequence[Span]) -> PassResult: ...


class FixedPass(Protocol):
    def __call__(
        self, values: NDArray[Any] | Rows, encoder_pages: Sequence[int] = (), kept: Mapping[str, Rows] | None = None
    ) -> dict[str, NDArray[Any]]:
        """A float32 copy of each output that is not `kept` in a table. Any keys and values go to the given pages."""


class Backend(Protocol):
    name: str
    """For messages."""
    memory_name: str

    def available_bytes(self) -> int: ...

    def load_matrix(
        self, parts: Sequence[NDArray[Any]], replacing: DeviceWeight | None = None, bits: int | None = None
    ) -> DeviceWeight:
        """Copy [outputs, inputs] arrays into one matrix, stacked along the outputs.

        With 8 or 4 `bits` it is quantised, and so are the inputs of products with it. With 32, neither is rounded.
        Arrays of `BLOCK_TYPES` stay as they are, whatever the `bits`. Those of a GGUF file are never replaced.
        It may take the memory of the matrix that it replaces, which has the same shape and bits.
        """

    def load_vector(self, values: NDArray[Any], replacing: DeviceWeight | None = None) -> DeviceWeight: ...

    def read_weight(self, weight: DeviceWeight) -> NDArray[Any]:
        """A copy of the values of a weight whose parts have one type."""

    def read_slices(self, weight: DeviceWeight, num_rows: int) -> Iterator[NDArray[Any]]:
        """Copies of each run of a matrix's parts that are floats or have one block type, `num_rows` at a time.

        That is a multiple of 32. A vector comes whole. Any thread may read a weight that `is_exact`.
        """

    def download(self, weights: Sequence[DeviceWeight]) -> Sequence[DeviceWeight]:
        """The same weights in the host's memory, where a CPU backend can compute with them."""

    def is_exact(self, weight: DeviceWeight) -> bool:
        """Whether it reads back as the values that were loaded, so that none was rounded."""

    def page_bytes(self, group: CacheGroup) -> int: ...

    def allocate_pages(self, group: CacheGroup, num_pages: int) -> Any: ...

    def copy_page(self, pages: Any, source: int, target: int) -> None:
        """Within what `allocate_pages` returned."""

    def slot_bytes(self, specs: Sequence[StateSpec]) -> int: ...

    def allocate_states(self, specs: Sequence[StateSpec], num_slots: int) -> Any: ...

    def allocate_rows(self, num_rows: int, width: int) -> Any:
        """A table of float32 in the device's memory."""

    def compile(self, graph: Graph, weights: Weights, cache: KVCache, capacity: Capacity) -> BatchPass:
        """For a graph that runs on a batch of tokens. Each span of a text encoder's is one whole input."""

    def compile_fixed(self, graph: Graph, weights: Weights, cache: KVCache | None = None) -> FixedPass:
        """For a graph with one input of a fixed shape, such as an encoder's."""

    def measure_limits(self) -> Limits: ...

    def close(self) -> None: ...


class ExportingBackend(Backend, Protocol):
    """A backend whose weights, pages and states can be kept on disk."""

    @property
    def export_format(self) -> str:
        """All that the layout of what it exports depends on, besides sametoken's code and the type of the KV cache."""

    @property
    def preferred_packing(self) -> str:
        """Its choice among layouts of weights that give the same bits. Weights packed otherwise are packed again."""

    def export_weights(self, weights: Sequence[DeviceWeight]) -> Entry: ...

    def import_weights(self, entry: Entry) -> Sequence[DeviceWeight]:
        """They use the entry's memory, which may be read-only. Then a weight that replaces one takes other memory."""

    def view_page(self, pages: Any, page: int) -> Any:
        """The bytes of one page of what `allocate_pages` returned, in the device's memory. It has a length."""

    def view_state(self, states: Any, slot: int) -> Any:
        """The same for a slot's state, without its log."""

    def view_rows(self, table: Any, rows: range) -> Any: ...

    def read_memory(self, view: Any) -> Bytes:
        """A copy of a view, as the passes so far leave it."""

    def write_memory(self, view: Any, data: Bytes) -> None: ...
