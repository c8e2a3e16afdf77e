"""Which stored tensors make up each of a decoder's weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Linear, Norm
from .architecture import Architecture
from .decoder import Decoder, Layer


@dataclass(frozen=True)
class Weight:
    """One matrix or vector of the decoder. Its tensors are transposed, stacked, reordered and offset, in that order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    transposed: bool = False
    rows: NDArray[np.intp] | None = field(default=None, compare=False)  # the rows to take, in order
    offset: float = 0.0
    min_bits: int | None = 4  # the fewest that it may be quantised to; None if it may not be

    @property
    def is_vector(self) -> bool:
        return len(self.shapes[0]) == 1


def assemble(model: Architecture, get: Callable[[Weight], Any], *, shares_head: bool) -> Decoder:
    """A decoder of whatever `get` returns for each weight."""
    names, storage, heads, width = model.names, model.storage, model.heads, model.width
    embedding_width, qkv_rows = model.embedding_width or width, _qkv_rows(model)

    def norm(module: str, size: int = width) -> Norm:
        weight = get(Weight((f"{module}.weight",), ((size,),), offset=float(storage.norm_weights_less_one)))
        bias = get(Weight((f"{module}.bias",), ((size,),))) if model.layer_norm else None
        return Norm(weight, bias, model.norm_epsilon, model.layer_norm)

    def linear(modules: Sequence[str], outputs: Sequence[int], inputs: int, has_bias: bool, rows: Any = None) -> Linear:
        outputs = outputs if len(modules) > 1 else [sum(outputs)]
        matrices, biases = (tuple(f"{module}.{kind}" for module in modules) for kind in ("weight", "bias"))
        matrix = get(Weight(matrices, tuple((count, inputs) for count in outputs), storage.transposed, rows))
        return Linear(
            matrix, get(Weight(biases, tuple((count,) for count in outputs), rows=rows)) if has_bias else None
        )

    def layer(prefix: str) -> Layer:
        def within(*modules: str) -> list[str]:
            return [prefix + module for module in modules]

        attention_norm = norm(prefix + names.attention_norm)
        return Layer(
            attention_norm=attention_norm,
            qkv=linear(within(*names.qkv), heads.qkv_widths, width, model.qkv_bias, qkv_rows),
            query_norm=norm(prefix + names.head_norms[0], heads.width) if names.head_norms else None,
            key_norm=norm(prefix + names.head_norms[1], heads.width) if names.head_norms else None,
            attention_out=linear(within(names.attention_out), [width], heads.qkv_widths[0], model.attention_out_bias),
            attention_out_norm=norm(prefix + names.output_norms[0]) if names.output_norms else None,
            mlp_norm=norm(prefix + names.mlp_norm) if names.mlp_norm else attention_norm,
            mlp_in=linear(within(*names.mlp_in), [model.mlp_width] * (1 + model.gated), width, model.mlp_bias),
            mlp_out=linear(within(names.mlp_out), [width], model.mlp_width, model.mlp_bias),
            mlp_out_norm=norm(prefix + names.output_norms[1]) if names.output_norms else None,
        )

    def table(module: str, num_rows: int, size: int, min_bits: int | None = 8, skipped: int = 0) -> Any:
        rows = np.arange(skipped, skipped + num_rows) if skipped else None
        return get(Weight((f"{module}.weight",), ((skipped + num_rows, size),), rows=rows, min_bits=min_bits))

    # The largest tensors come first, while there is most room for their unpacked copies.
    tokens = table(names.tokens, model.vocab_size, embedding_width)
    head = tokens if shares_head else table(names.head, model.vocab_size, embedding_width)
    head_bias = get(Weight((f"{names.head}.bias",), ((model.vocab_size,),))) if model.head_bias else None
    skipped = storage.num_unused_positions
    return Decoder(
        architecture=model,
        tokens=tokens,
        project_in=linear(names.projections[:1], [width], embedding_width, False) if names.projections else None,
        positions=table(names.positions, model.num_positions, width, None, skipped) if names.positions else None,
        layers=tuple(layer(f"{names.layers}.{index}.") for index in range(len(model.layers))),
        final_norm=norm(names.final_norm) if names.final_norm else None,
        project_out=linear(names.projections[1:], [embedding_width], width, False) if names.projections else None,
        head=Linear(head, head_bias),
    )


def _qkv_rows(model: Architecture) -> NDArray[np.intp] | None:
    """The order that puts all queries, then keys, then values, with each rotary pair half a rotation apart."""
    storage, heads, rotary = model.storage, model.heads, model.layers[0].rotary
    if not storage.qkv_by_head and not storage.adjacent_rotary_pairs:
        return None
    rows = np.arange(sum(heads.qkv_widths)).reshape(-1, heads.width)
    if storage.qkv_by_head:
        rows = rows.reshape(-1, 3, heads.width).transpose(1, 0, 2).reshape(-1, heads.width)
    if storage.adjacent_rotary_pairs and rotary:
        turned = rows[: -heads.num_kv, : 2 * len(rotary.frequencies)]
        turned[:] = np.concatenate([turned[:, 0::2], turned[:, 1::2]], axis=1)
    return rows.ravel()
