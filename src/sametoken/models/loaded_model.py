"""Finds a model's weights in a checkpoint, loads them into a backend, and replaces them later."""

import copy
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend, DeviceWeight
from ..backends.ops import Param
from ..errors import ModelError
from ..loader import headers
from ..loader.tensors import FLOAT_TYPES, StoredTensor, Tensors, in_memory
from ..utils.floats import stacked
from ..utils.weight_types import BLOCK_TYPES, SCALED_TYPES, block_type_of
from .fingerprint import SLICE_ROWS, digest_of_slices, sliced
from .layers.module import Weight
from .model import Model

_log = logging.getLogger("sametoken")
_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")  # in state dicts, but not weights
_MAX_LISTED = 4
_MAX_DIGEST_THREADS = 8  # each may hold the tensors of one weight


class WeightCache(Protocol):
    def load(self, model: "LoadedModel", backend: Backend, load_tensors: Callable[[], None]) -> bytes:
        """Give the model its weights, from the cache or through `load_tensors`. Returns its `disk_key`."""


class LoadedModel:
    """A model with its weights. Making one checks every tensor's name, shape and type. Only `load` reads their data."""

    encoder_checksum = b""
    """Set by whoever keeps the weights up to date. While a draft's equals the target's, it skips its own encoder."""
    is_fingerprinted = False
    """Whether `digest` may be asked for, which needs the values of weights from before the backend rounded them."""
    weight_cache: WeightCache | None = None
    """Set before `load`, together with `is_fingerprinted`."""
    disk_key: bytes | None = None
    """A digest of the architecture and the weights, if they came through a `weight_cache`, until they are updated."""
    mapped_bytes = 0

    def __init__(
        self, name: str, model: Model, tensors: Tensors, bits: int | None = None, *, shares_encoder: bool = False
    ) -> None:
        """One that `shares_encoder` loads no encoder, and reads the output of its target's."""
        self.name, self.model, self.bits = name, model, bits
        self.has_encoder = bool(model.encoder) and not shares_encoder
        self.weights: dict[Param, DeviceWeight] = {}
        self._digests: dict[Weight, bytes] = {}
        self._sources: dict[Weight, Tensors] = {}  # of rounded weights that have no digest yet
        self._is_in_blocks: dict[Weight, bool] = {}
        self._skipped = set() if self.has_encoder else set(encoder_tensor_names(model))
        self._embedding, self._head = model.embed_tokens.weight, model.lm_head.weight
        self._unloaded = self._renamed(tensors)
        # Like transformers, keep a stored head that differs from the embedding even if the config ties them.
        self.is_tied = model.tie_word_embeddings and self._merge_head(self._unloaded)
        self.own_weights = [weight for weight in model.weights() if self._loads(weight)]
        self._shapes = {
            name: shape[::-1] if weight.transposed else shape
            for weight in self.own_weights
            for name, shape in weight.parts
        }
        for zeros in (part for weight in self.own_weights for part in weight.zero_parts):
            self._unloaded[zeros] = in_memory(zeros, np.zeros(self._shapes[zeros], np.float32))
        for weight in self.own_weights:
            if weight.default and weight.name not in self._unloaded:
                self._unloaded[weight.name] = in_memory(weight.name, weight.default())
        self._check_complete()
        head = self._unloaded.get((self._embedding if self.is_tied else self._head).name)
        self.has_quantized_head = bool(bits or (head and head.is_blocks))
        self.num_bytes = sum(self._loaded_bytes(weight) for weight in self.own_weights)
        self.head_bytes = self._loaded_bytes(self._embedding if self.is_tied else self._head) if head else 0
        self.peak_bytes = self._peak_bytes()
        self.num_values = sum(map(math.prod, self._shapes.values()))

    @functools.cached_property
    def bytes_per_token(self) -> float:
        """About how much of the weights a pass over one token reads."""
        return self.model.cost().weights * self.num_bytes / self.num_values

    def load(self, backend: Backend) -> None:
        if self.weight_cache:
            self.disk_key = self.weight_cache.load(self, backend, lambda: self._load(self._unloaded, backend))
        else:
            self._load(self._unloaded, backend)
        self._unloaded = {}  # closes the files that no digest needs

    def packing(self) -> list[tuple[str, tuple[int, ...], int | None]]:
        """The name, shape and bits of each of `own_weights`."""
        return [(weight.name, weight.shape, self._bits_of(weight)) for weight in self.own_weights]

    def use_mapped(self, weights: Sequence[DeviceWeight], digests: Sequence[bytes]) -> None:
        """For a `WeightCache`, with the packed form and the digest of each of `own_weights`."""
        self.weights |= zip(self.own_weights, weights, strict=True)
        self._digests |= zip(self.own_weights, digests, strict=True)
        for weight in self.own_weights:
            self._is_in_blocks[weight] = any(self._unloaded[name].is_blocks for name in weight.part_names)
        self.mapped_bytes = self.num_bytes
        self._share_weights()

    def downloaded(self, backend: Backend) -> "LoadedModel":
        """A copy whose weights a CPU backend can compute with."""
        other, weights = copy.copy(self), backend.download([self.weights[weight] for weight in self.own_weights])
        other.weights = dict(zip(self.own_weights, weights, strict=True))
        other._share_weights()  # noqa: SLF001
        return other

    def update(self, tensors: Tensors, backend: Backend) -> None:
        """Replace some or all tensors. If one is refused, none is replaced. Graphs must then be compiled again."""
        self.prepare_update(tensors)(backend)

    def prepare_update(self, tensors: Tensors, *, is_draft: bool = False) -> Callable[[Backend], None]:
        """Checks the tensors, and returns what replaces them."""
        renamed = {name: tensor for name, tensor in self._renamed(tensors).items() if not name.endswith(_BUFFERS)}
        if self.is_tied and not self._merge_head(renamed):
            raise ModelError(
                f"{self.name} ties {self._head.name} to {self._embedding.name}, but different values were given"
            )
        for name, tensor in renamed.items():
            if name not in self._shapes:
                raise ModelError(f"{self.name} has no weight called {name}")
            self._check(name, tensor)
        for weight in self.own_weights:
            # Rounding the rest of a stack a second time would change it. That can only cost a draft some accuracy.
            is_rounded = (self._bits_of(weight) and not is_draft) or self._is_in_blocks.get(weight)
            if is_rounded and 0 < len(renamed.keys() & weight.part_names) < len(weight.parts):
                names = weight.part_names
                listed = ", ".join(names) if len(names) <= _MAX_LISTED else f"all of {names[0]} to {names[-1]}"
                raise ModelError(f"{self.name} is quantised, so give {listed} in one call")
        return functools.partial(self._load, renamed)

    def digest(self, backend: Backend, num_threads: int) -> bytes:
        return b"".join(self.weight_digests(backend, num_threads))

    def weight_digests(self, backend: Backend, num_threads: int) -> list[bytes]:
        """A digest of the source tensors' values for each weight, in the order in which the model uses them.

        A weight that the backend holds exactly is read back from it. One that it has rounded is read from its file.
        """

        def compute(weight: Weight) -> None:
            if source := self._sources.get(weight):
                self._digests[weight] = digest_of_slices(sliced(self._read(weight, source, backend)))
                del self._sources[weight]
            elif weight not in self._digests:
                self._digests[weight] = digest_of_slices(backend.read_slices(self.weights[weight], SLICE_ROWS))

        with ThreadPoolExecutor(min(num_threads, _MAX_DIGEST_THREADS)) as threads:
            list(threads.map(compute, self._in_loading_order()))
        return [self._digests[weight] for weight in self.own_weights]

    def unloaded_encoder(self) -> list[StoredTensor]:
        """The encoder's tensors. They are there until `load`."""
        return [self._unloaded[name] for name in encoder_tensor_names(self.model)]

    def _loads(self, weight: Weight) -> bool:
        return weight.name not in self._skipped and not (self.is_tied and weight == self._head)

    def _bits_of(self, weight: Weight) -> int | None:
        return weight.bits_for(self.bits)

    def _loaded_bytes(self, weight: Weight) -> int:
        def of_part(tensor: StoredTensor) -> int:
            if block := BLOCK_TYPES.get(tensor.type_name):  # a scale takes at least 16 bits
                return math.prod(tensor.shape) // block.num_weights * (block.num_bytes + block.num_bytes % 2)
            if bits := self._bits_of(weight):
                return math.prod(tensor.shape) * (2 * bits + 1) // 16  # half a bit for its share of a scale
            return tensor.num_bytes

        return sum(of_part(self._unloaded[name]) for name in weight.part_names)

    def _peak_bytes(self) -> int:
        """While it loads. A weight's tensors are read whole before they are packed, so the largest go first."""
        order = self._in_loading_order()
        loaded = itertools.accumulate(map(self._loaded_bytes, order))
        read = (sum(self._unloaded[name].num_bytes for name in weight.part_names) for weight in order)
        return max(held + extra for held, extra in zip(loaded, read, strict=True))

    def _in_loading_order(self) -> list[Weight]:
        return sorted(self.own_weights, key=lambda weight: -math.prod(weight.shape))

    def _renamed(self, tensors: Tensors) -> dict[str, StoredTensor]:
        renamed: dict[str, StoredTensor] = {}
        for stored_name, tensor in tensors.items():
            if (name := self.model.own_name(stored_name)) is None or name in self._skipped:
                continue
            if self.model.renames and name in renamed and not _same_values(renamed[name], tensor):
                raise ModelError(f"{self.name} ties {stored_name} to {name}, but different values were given")
            renamed[name] = tensor
        for name in (name for weight in self.model.weights() if weight.transposed for name in weight.part_names):
            if name in renamed:
                renamed[name] = _by_inputs(renamed[name])
        try:
            for module in self.model.modules():
                module.split_stacked(renamed)
        except ModelError as error:
            raise ModelError(f"{self.name}: {error}") from None
        return renamed

    def _merge_head(self, tensors: dict[str, StoredTensor]) -> bool:
        """Leave the embedding alone in `tensors` to stand for the head too, unless the two differ."""
        embedding, head = self._embedding.name, self._head.name
        if head in tensors:
            if embedding in tensors and not _same_values(tensors[embedding], tensors[head]):
                return False
            tensors[embedding] = tensors.pop(head)
        return True

    def _check_complete(self) -> None:
        for name in self._shapes:
            if name not in self._unloaded:
                raise ModelError(f"{self.name} has no tensor {name}")
            self._check(name, self._unloaded[name])
        # AutoGPTQ gave every quantised matrix a bias, which is zero if the model has none.
        quantized = (name for name, tensor in self._unloaded.items() if tensor.type_name in SCALED_TYPES)
        expected = self._shapes.keys() | {name.removesuffix("weight") + "bias" for name in quantized}
        if unused := [name for name in self._unloaded if name not in expected and not name.endswith(_BUFFERS)]:
            message = "sametoken: %s has %d tensors that its config has no use for, such as %s"
            _log.warning(message, self.name, len(unused), unused[0])

    def _check(self, name: str, tensor: StoredTensor) -> None:
        if tensor.shape != self._shapes[name]:
            raise ModelError(
                f"{self.name}: {name} has the shape {tensor.shape}, but the config says {self._shapes[name]}"
            )
        if tensor.type_name not in FLOAT_TYPES and (len(tensor.shape) != 2 or not tensor.is_blocks):
            raise ModelError(
                f"{self.name}: {name} has the type {tensor.type_name}. Supported: {', '.join(FLOAT_TYPES)}"
            )

    def _load(self, tensors: Tensors, backend: Backend) -> None:
        self.disk_key = None
        for weight in self._in_loading_order():
            if not any(name in tensors for name in weight.part_names):
                continue
            parts, old = self._read(weight, tensors, backend), self.weights.get(weight)
            if weight.is_vector:
                values = stacked(parts).ravel()
                self.weights[weight] = backend.load_vector(values + weight.offset if weight.offset else values, old)
            else:
                self.weights[weight] = backend.load_matrix(parts, old, self._bits_of(weight))
                self._is_in_blocks[weight] = any(map(block_type_of, parts))
            self._note_source(weight, tensors, parts, backend, is_update=old is not None)
            del parts  # before the next are read
        self._share_weights()

    def _share_weights(self) -> None:
        if self.is_tied:
            self.weights[self._head] = self.weights[self._embedding]

    def _note_source(
        self, weight: Weight, tensors: Tensors, parts: list[NDArray[Any]], backend: Backend, *, is_update: bool
    ) -> None:
        """Tensors in memory may be changed later, and are too large to keep, so a rounded weight's are digested now."""
        self._digests.pop(weight, None)
        self._sources.pop(weight, None)
        if self.is_fingerprinted and not backend.is_exact(self.weights[weight]):
            if is_update or any(tensors[name].is_in_memory for name in weight.part_names):
                self._digests[weight] = digest_of_slices(sliced(parts))
            else:
                self._sources[weight] = {name: tensors[name] for name in weight.part_names}

    def _read(self, weight: Weight, tensors: Tensors, backend: Backend) -> list[NDArray[Any]]:
        order = weight.row_order
        parts = {name: tensors[name].read() for name in weight.part_names if name in tensors}
        parts = {name: values.T if weight.transposed else _flattened(values) for name, values in parts.items()}
        if weight.column_order is not None:
            parts = {name: values[:, weight.column_order] for name, values in parts.items()}
        if len(parts) < len(weight.parts):  # an update of some of a stack: the rest comes from what is loaded
            old = backend.read_weight(self.weights[weight])
            old = old if order is None else old[np.unique(order, return_index=True)[1]]
            ends = np.cumsum([shape[0] for _, shape in weight.parts])
            parts = dict(zip(weight.part_names, np.split(old, ends[:-1]), strict=True)) | parts
        return list(parts.values()) if order is None else _in_order(list(parts.values()), order)


def encoder_tensor_names(model: Model) -> list[str]:
    return [name for weight in model.encoder.weights() for name in weight.part_names] if model.encoder else []


def have_same_encoder(a: LoadedModel, b: LoadedModel) -> bool:
    """Before either is loaded. A distilled model keeps its teacher's encoder, perhaps in another type."""
    if not a.model.encoder or a.model.encoder != b.model.encoder:
        return False
    return all(map(_same_values, a.unloaded_encoder(), b.unloaded_encoder()))


def _by_inputs(tensor: StoredTensor) -> StoredTensor:
    """For a weight whose floats lie as [input, output]. Blocks run along the inputs, so they must read transposed."""
    if tensor.type_name not in SCALED_TYPES and not tensor.swap_axes:
        return tensor
    matrix = tensor.swap_axes() if tensor.swap_axes else tensor  # GPTQ has swapped them already
    return StoredTensor(matrix.shape[::-1], matrix.type_name, lambda: matrix.read().T)


def _flattened(values: NDArray[Any]) -> NDArray[Any]:
    """A convolution's [output, input, tap] becomes a matrix over the columns that `Im2col` makes."""
    return values.transpose(0, 2, 1).reshape(len(values), -1) if values.ndim == 3 else values


def _in_order(parts: list[NDArray[Any]], order: NDArray[np.intp]) -> list[NDArray[Any]]:
    """Those rows of the stack. Blocks of two types cannot be joined, so each run of rows from one part stays apart."""
    if len({part.dtype for part in parts}) == 1 or not any(map(block_type_of, parts)):
        return [stacked(parts)[order]]
    starts = np.cumsum([0, *map(len, parts)])
    owners = np.searchsorted(starts, order, "right") - 1
    runs = np.split(np.arange(len(order)), np.flatnonzero(np.diff(owners)) + 1)
    return [parts[owners[run[0]]][order[run] - starts[owners[run[0]]]] for run in runs]


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    if a.shape != b.shape or not {a.type_name, b.type_name} <= FLOAT_TYPES.keys() or not a.shape:
        return False
    if headers.skips("whether tensors that may be copies of each other are equal. They are counted once"):
        return True
    rows = zip(np.atleast_2d(a.read()), np.atleast_2d(b.read()), strict=True)
    common = a.type_name if a.type_name == b.type_name else "float32"
    return all(len({row.astype(FLOAT_TYPES[common], copy=False).tobytes() for row in pair}) == 1 for pair in rows)
