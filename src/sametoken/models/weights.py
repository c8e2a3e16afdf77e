"""Finds a decoder's weights in a checkpoint and loads them into a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Backend, Linear, Norm
from ..checkpoints.tensors import FLOAT_TYPES, StoredTensor, Tensors
from ..errors import ModelError
from .architecture import Architecture
from .decoder import Decoder, Layer


@dataclass(frozen=True)
class Weight:
    """One matrix or vector of the decoder, and the tensors that are stacked to make it."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    transposed: bool = False


class Weights:
    """A decoder's weights. Making one checks every name, shape and type; only `load` reads the data."""

    def __init__(self, architecture: Architecture, tensors: Tensors, source: str) -> None:
        self._architecture, self._source = architecture, source
        self._tensors = {name.removeprefix(architecture.names.base): tensor for name, tensor in tensors.items()}
        tokens, head = f"{architecture.names.tokens}.weight", f"{architecture.names.head}.weight"
        if architecture.tied and tokens not in self._tensors and head in self._tensors:
            self._tensors[tokens] = self._tensors.pop(head)
        # Like transformers, keep a stored head that differs from the embedding even if the config ties them.
        self._shares_head = architecture.tied and (
            head not in self._tensors or _same_values(self._tensors[tokens], self._tensors[head])
        )
        self.num_bytes = 0
        _assemble(architecture, self._check, self._shares_head)

    def load(self, backend: Backend) -> tuple[Decoder, list[Any]]:
        """The decoder, and all its matrices and vectors in a fixed order."""
        loaded = []

        def load_one(weight: Weight) -> Any:
            parts = [self._read(name, weight) for name in weight.names]
            is_vector = len(weight.shapes[0]) == 1
            loaded.append(backend.load_vector(np.concatenate(parts)) if is_vector else backend.load_matrix(parts))
            return loaded[-1]

        return _assemble(self._architecture, load_one, self._shares_head), loaded

    def _read(self, name: str, weight: Weight) -> NDArray[Any]:
        values = self._tensors[name].read()
        return values.astype(np.float32) if values.ndim == 1 else values.T if weight.transposed else values

    def _check(self, weight: Weight) -> None:
        for name, shape in zip(weight.names, weight.shapes, strict=True):
            if name not in self._tensors:
                raise ModelError(f"{self._source} has no tensor {name}")
            tensor, expected = self._tensors[name], shape[::-1] if weight.transposed else shape
            if tensor.shape != expected:
                raise ModelError(f"{self._source}: {name} has the shape {tensor.shape}, but the config says {expected}")
            if tensor.type_name not in FLOAT_TYPES:
                supported = ", ".join(FLOAT_TYPES)
                raise ModelError(f"{self._source}: {name} has the type {tensor.type_name}. Supported: {supported}")
            self.num_bytes += tensor.num_bytes


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    if (a.shape, a.type_name) != (b.shape, b.type_name) or a.type_name not in FLOAT_TYPES:
        return False
    rows = zip(a.read(), b.read(), strict=True)
    return all(first.tobytes() == second.tobytes() for first, second in rows)


def _assemble(model: Architecture, get: Callable[[Weight], Any], shares_head: bool) -> Decoder:
    names, heads, width = model.names, model.heads, model.width

    def table(module: str, num_rows: int) -> Any:
        return get(Weight((f"{module}.weight",), ((num_rows, width),)))

    def norm(module: str) -> Norm:
        bias = get(Weight((f"{module}.bias",), ((width,),))) if model.layer_norm else None
        return Norm(get(Weight((f"{module}.weight",), ((width,),))), bias, model.norm_epsilon, model.layer_norm)

    def linear(prefix: str, modules: Sequence[str], outputs: list[int], inputs: int, has_bias: bool) -> Linear:
        outputs = outputs if len(modules) > 1 else [sum(outputs)]
        matrices, biases = (tuple(f"{prefix}{module}.{kind}" for module in modules) for kind in ("weight", "bias"))
        matrix = get(Weight(matrices, tuple((count, inputs) for count in outputs), names.transposed))
        return Linear(matrix, get(Weight(biases, tuple((count,) for count in outputs))) if has_bias else None)

    def layer(prefix: str) -> Layer:
        qkv = [count * heads.width for count in (heads.num_queries, heads.num_kv, heads.num_kv)]
        return Layer(
            attention_norm=norm(prefix + names.attention_norm),
            qkv=linear(prefix, names.qkv, qkv, width, model.qkv_bias),
            attention_out=linear(prefix, [names.attention_out], [width], qkv[0], model.attention_out_bias),
            mlp_norm=norm(prefix + names.mlp_norm),
            mlp_in=linear(prefix, names.mlp_in, [model.mlp_width] * (1 + model.gated), width, model.mlp_bias),
            mlp_out=linear(prefix, [names.mlp_out], [width], model.mlp_width, model.mlp_bias),
        )

    # The largest tensors come first, while there is most room for their unpacked copies.
    tokens = table(names.tokens, model.vocab_size)
    return Decoder(
        architecture=model,
        tokens=tokens,
        head=Linear(tokens if shares_head else table(names.head, model.vocab_size)),
        positions=table(names.positions, model.num_positions) if names.positions else None,
        layers=tuple(layer(f"{names.layers}.{index}.") for index in range(len(model.layers))),
        final_norm=norm(names.final_norm),
    )
