"""Which stored tensors make up each of a model's weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import Heads, Linear, Norm
from .architecture import Architecture, AudioEncoder
from .decoder import CrossAttention, Decoder, Layer
from .encoder import Encoder


@dataclass(frozen=True)
class Weight:
    """One matrix or vector of a model. Its tensors are transposed, stacked, reordered and offset, in that order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    transposed: bool = False
    rows: NDArray[np.intp] | None = field(default=None, compare=False)  # the rows to take, in order
    offset: float = 0.0
    min_bits: int | None = 4  # the fewest that it may be quantised to; None if it may not be

    @property
    def is_vector(self) -> bool:
        return len(self.shapes[0]) == 1


@dataclass(frozen=True)
class Layout:
    """Builds a decoder or an encoder of whatever `get` returns for each weight."""

    model: Architecture
    get: Callable[[Weight], Any]

    def decoder(self, *, shares_head: bool) -> Decoder:
        model, names, width = self.model, self.model.names, self.model.width
        embedding_width, skipped = model.embedding_width or width, model.storage.num_unused_positions
        # The largest tensors come first, while there is most room for their unpacked copies.
        tokens = self._table(names.tokens, model.vocab_size, embedding_width)
        head = tokens if shares_head else self._table(names.head, model.vocab_size, embedding_width)
        head_bias = self.get(Weight((f"{names.head}.bias",), ((model.vocab_size,),))) if model.head_bias else None
        inward, outward = (names.projections or ())[:1], (names.projections or ())[1:]
        prefixes = [f"{names.layers}.{index}." for index in range(len(model.layers))]
        return Decoder(
            architecture=model,
            tokens=tokens,
            project_in=self._linear(inward, [width], embedding_width, False) if inward else None,
            positions=names.positions and self._table(names.positions, model.num_positions, width, None, skipped),
            layers=tuple(self._layer(each, model.heads, model.mlp_width, bool(model.encoder)) for each in prefixes),
            final_norm=self._norm(names.final_norm) if names.final_norm else None,
            project_out=self._linear(outward, [embedding_width], width, False) if outward else None,
            head=Linear(head, head_bias),
        )

    def encoder(self, shape: AudioEncoder) -> Encoder:
        width, (first, second) = self.model.width, (shape.prefix + name for name in shape.convolutions)
        prefixes = [f"{shape.prefix}{shape.layers}.{index}." for index in range(shape.num_layers)]
        return Encoder(
            heads=shape.heads,
            activation=self.model.activation,
            convolutions=(self._convolution(first, shape.num_bands), self._convolution(second, width)),
            positions=self._table(shape.prefix + shape.positions, shape.length, width, None),
            layers=tuple(self._layer(prefix, shape.heads, shape.mlp_width, False) for prefix in prefixes),
            final_norm=self._norm(shape.prefix + shape.final_norm),
        )

    def _layer(self, prefix: str, heads: Heads, mlp_width: int, has_source: bool) -> Layer:
        model, names, width, norm, linear = self.model, self.model.names, self.model.width, self._norm, self._linear

        def within(*modules: str) -> list[str]:
            return [prefix + module for module in modules]

        attention_norm = norm(prefix + names.attention_norm)
        return Layer(
            attention_norm=attention_norm,
            qkv=linear(within(*names.qkv), heads.qkv_widths, width, model.qkv_bias, _qkv_rows(model)),
            query_norm=norm(prefix + names.head_norms[0], heads.width) if names.head_norms else None,
            key_norm=norm(prefix + names.head_norms[1], heads.width) if names.head_norms else None,
            attention_out=linear(within(names.attention_out), [width], heads.qkv_widths[0], model.attention_out_bias),
            attention_out_norm=norm(prefix + names.output_norms[0]) if names.output_norms else None,
            cross_attention=self._cross_attention(*within(*names.cross_attention)) if has_source else None,
            mlp_norm=norm(prefix + names.mlp_norm) if names.mlp_norm else attention_norm,
            mlp_in=linear(within(*names.mlp_in), [mlp_width] * (1 + model.gated), width, model.mlp_bias),
            mlp_out=linear(within(names.mlp_out), [width], mlp_width, model.mlp_bias),
            mlp_out_norm=norm(prefix + names.output_norms[1]) if names.output_norms else None,
        )

    def _cross_attention(self, norm: str, queries: str, keys: str, values: str, out: str) -> CrossAttention:
        width = self.model.width
        return CrossAttention(
            norm=self._norm(norm),
            queries=self._linear([queries], [width], width, True),
            keys_and_values=self._linear([keys, values], [width, width], width, True),
            out=self._linear([out], [width], width, True),
        )

    def _norm(self, module: str, size: int | None = None) -> Norm:
        model, shapes = self.model, ((size or self.model.width,),)
        weight = self.get(Weight((f"{module}.weight",), shapes, offset=float(model.storage.norm_weights_less_one)))
        bias = self.get(Weight((f"{module}.bias",), shapes)) if model.layer_norm else None
        return Norm(weight, bias, model.norm_epsilon, model.layer_norm)

    def _linear(
        self, modules: Sequence[str], outputs: Sequence[int], inputs: int, has_bias: bool, rows: Any = None
    ) -> Linear:
        outputs = outputs if len(modules) > 1 else [sum(outputs)]
        matrices, biases = (tuple(f"{module}.{kind}" for module in modules) for kind in ("weight", "bias"))
        matrix = Weight(matrices, tuple((count, inputs) for count in outputs), self.model.storage.transposed, rows)
        bias = Weight(biases, tuple((count,) for count in outputs), rows=rows)
        return Linear(self.get(matrix), self.get(bias) if has_bias else None)

    def _convolution(self, module: str, inputs: int) -> Linear:
        matrix = self.get(Weight((f"{module}.weight",), ((self.model.width, inputs, 3),), min_bits=None))
        return Linear(matrix, self.get(Weight((f"{module}.bias",), ((self.model.width,),))))

    def _table(self, module: str, num_rows: int, size: int, min_bits: int | None = 8, skipped: int = 0) -> Any:
        rows = np.arange(skipped, skipped + num_rows) if skipped else None
        return self.get(Weight((f"{module}.weight",), ((skipped + num_rows, size),), rows=rows, min_bits=min_bits))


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
