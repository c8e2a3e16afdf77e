"""A model with its weights: found in a checkpoint, loaded into a backend, and perhaps replaced later."""

import hashlib
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend
from ..checkpoints.tensors import FLOAT_TYPES, StoredTensor, Tensors, in_memory
from ..errors import ModelError
from .architecture import Architecture, essentials
from .decoder import Decoder
from .encoder import Encoder
from .layout import Layout, Weight

_log = logging.getLogger("sametoken")
_BUFFERS = (".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias")  # in state dicts, but not weights


class Network:
    """Making one checks every tensor's name, shape and type. Only `load` reads their data."""

    decoder: Decoder
    encoder: Encoder | None
    encoder_checksum = b""
    """Set by whoever keeps the weights up to date. While a draft's is the target's, it borrows that encoder too."""

    def __init__(
        self, name: str, architecture: Architecture, tensors: Tensors, bits: int | None = None, *, borrows: bool = False
    ) -> None:
        """One that `borrows` has no encoder of its own, and reads the target's."""
        self.name, self.architecture, self.bits, self._borrows = name, architecture, bits, borrows
        self._tokens, self._head = f"{architecture.names.tokens}.weight", f"{architecture.names.head}.weight"
        self._unloaded = self._renamed(tensors)
        # Like transformers, keep a stored head that differs from the embedding even if the config ties them.
        self._shares_head = architecture.tied and self._merge_head(self._unloaded)
        self._weights: list[Weight] = []
        self._assemble(self._weights.append)
        self._shapes = {
            name: shape[::-1] if weight.transposed else shape
            for weight in self._weights
            for name, shape in zip(weight.names, weight.shapes, strict=True)
        }
        for tensor_name, shape in self._shapes.items():
            if tensor_name.endswith(architecture.storage.absent_zeros):
                self._unloaded[tensor_name] = in_memory(tensor_name, np.zeros(shape, np.float32))
            if tensor_name not in self._unloaded:
                raise ModelError(f"{name} has no tensor {tensor_name}")
            self._check(tensor_name, self._unloaded[tensor_name])
        if unused := [each for each in self._unloaded if each not in self._shapes and not each.endswith(_BUFFERS)]:
            _log.warning(
                "sametoken: %s has %d tensors that its config has no use for, such as %s", name, len(unused), unused[0]
            )
        self.num_bytes = sum(self._loaded_bytes(weight) for weight in self._weights)
        self.num_values = sum(map(math.prod, self._shapes.values()))
        self._loaded: dict[Weight, Any] = {}

    def load(self, backend: Backend) -> None:
        self._load(self._unloaded, backend)
        self._unloaded = {}  # closes the files

    def update(self, tensors: Tensors, backend: Backend, *, is_draft: bool = False) -> None:
        """Replace some or all tensors. If one is refused, none is replaced. Forward passes must be prepared again."""
        renamed = {name: tensor for name, tensor in self._renamed(tensors).items() if not name.endswith(_BUFFERS)}
        if self._shares_head and not self._merge_head(renamed):
            raise ModelError(f"{self.name} ties {self._head} to {self._tokens}, but different values were given")
        for name, tensor in renamed.items():
            if name not in self._shapes:
                raise ModelError(f"{self.name} has no weight called {name}")
            self._check(name, tensor)
        for weight in self._weights:  # rounding the rest of a stack a second time would change it
            if self._bits_of(weight) and not is_draft and 0 < len(renamed.keys() & weight.names) < len(weight.names):
                raise ModelError(f"{self.name} is quantised, so give {', '.join(weight.names)} in one call")
        self._load(renamed, backend)

    def digest(self, backend: Backend) -> bytes:
        parts = [ascii(essentials(self.architecture)).encode(), *map(backend.digest, self._loaded.values())]
        return hashlib.sha256(b"".join(parts)).digest()

    def has_encoder_of(self, other: "Network") -> bool:
        """Before either is loaded. A distilled model keeps its teacher's encoder, perhaps in another type."""
        ours, theirs = self.architecture, other.architecture
        if not ours.encoder or (ours.encoder, ours.activation) != (theirs.encoder, theirs.activation):
            return False
        names = [name for name in self._shapes if name.startswith(ours.encoder.prefix)]
        return all(_same_values(self._unloaded[name], other._unloaded[name]) for name in names)

    def _assemble(self, get: Callable[[Weight], Any]) -> tuple[Decoder, Encoder | None]:
        layout, shape = Layout(self.architecture, get), None if self._borrows else self.architecture.encoder
        return layout.decoder(shares_head=self._shares_head), layout.encoder(shape) if shape else None

    def _bits_of(self, weight: Weight) -> int | None:
        return max(self.bits, weight.min_bits) if self.bits and weight.min_bits and not weight.is_vector else None

    def _loaded_bytes(self, weight: Weight) -> int:
        if bits := self._bits_of(weight):
            return sum(map(math.prod, weight.shapes)) * (2 * bits + 1) // 16  # half a bit for its share of a scale
        return sum(self._unloaded[name].num_bytes for name in weight.names)

    def _renamed(self, tensors: Tensors) -> dict[str, StoredTensor]:
        names = self.architecture.names
        renamed = {name.removeprefix("_orig_mod.").removeprefix(names.base): tensor for name, tensor in tensors.items()}
        if "lm_head.weight" in renamed:  # what transformers calls it in memory, whatever the file does
            renamed[self._head] = renamed.pop("lm_head.weight")
        if self._borrows and (encoder := self.architecture.encoder):
            return {name: tensor for name, tensor in renamed.items() if not name.startswith(encoder.prefix)}
        return renamed

    def _merge_head(self, tensors: dict[str, StoredTensor]) -> bool:
        """Leave the embedding alone in `tensors` to stand for the head too, unless the two differ."""
        if self._head in tensors:
            if self._tokens in tensors and not _same_values(tensors[self._tokens], tensors[self._head]):
                return False
            tensors[self._tokens] = tensors.pop(self._head)
        return True

    def _check(self, name: str, tensor: StoredTensor) -> None:
        if tensor.shape != self._shapes[name]:
            raise ModelError(
                f"{self.name}: {name} has the shape {tensor.shape}, but the config says {self._shapes[name]}"
            )
        if tensor.type_name not in FLOAT_TYPES:
            raise ModelError(
                f"{self.name}: {name} has the type {tensor.type_name}. Supported: {', '.join(FLOAT_TYPES)}"
            )

    def _load(self, tensors: Tensors, backend: Backend) -> None:
        for weight in self._weights:
            if any(name in tensors for name in weight.names):
                parts, old = self._read(weight, tensors, backend), self._loaded.get(weight)
                if weight.is_vector:
                    values = _stacked(parts)
                    self._loaded[weight] = backend.load_vector(values + weight.offset if weight.offset else values, old)
                else:
                    self._loaded[weight] = backend.load_matrix(parts, old, self._bits_of(weight))
        self.decoder, self.encoder = self._assemble(self._loaded.__getitem__)

    def _read(self, weight: Weight, tensors: Tensors, backend: Backend) -> list[NDArray[Any]]:
        parts = {name: tensors[name].read() for name in weight.names if name in tensors}
        parts = {name: values.T if weight.transposed else _flattened(values) for name, values in parts.items()}
        if len(parts) < len(weight.names):  # an update of some of a stack: the rest comes from what is loaded
            old = backend.read_weight(self._loaded[weight])
            old = old if weight.rows is None else old[np.argsort(weight.rows)]
            ends = np.cumsum([shape[0] for shape in weight.shapes])
            parts = dict(zip(weight.names, np.split(old, ends[:-1]), strict=True)) | parts
        return list(parts.values()) if weight.rows is None else [_stacked(list(parts.values()))[weight.rows]]


def _flattened(values: NDArray[Any]) -> NDArray[Any]:
    """A convolution's [output, input, place] becomes a matrix over a row's neighbours."""
    return values.transpose(0, 2, 1).reshape(len(values), -1) if values.ndim == 3 else values


def _stacked(parts: list[NDArray[Any]]) -> NDArray[Any]:
    is_uniform = parts[0].ndim == 2 and len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if is_uniform else [part.astype(np.float32) for part in parts])


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    if a.shape != b.shape or not {a.type_name, b.type_name} <= FLOAT_TYPES.keys() or not a.shape:
        return False
    rows = zip(np.atleast_2d(a.read()), np.atleast_2d(b.read()), strict=True)
    common = a.type_name if a.type_name == b.type_name else "float32"
    return all(len({row.astype(FLOAT_TYPES[common], copy=False).tobytes() for row in pair}) == 1 for pair in rows)
