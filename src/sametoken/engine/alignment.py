"""Gives a caller the queries and keys of some cross-attention heads, from which it can align tokens with their audio.

The decoder computes them anyway, so nothing is run again.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..backends import ops
from ..backends.cache_spec import CrossAttentionSpec
from ..backends.graph import Graph
from ..backends.interface import PassResult
from .encoder_input import AlignmentHeads


def with_queries(decoder: Graph) -> Graph:
    """With one more output for each layer, which has a row for every token."""
    attentions = (op for op in decoder.ops if isinstance(op, ops.PagedAttention))
    queries = (op.queries for op in attentions if isinstance(op.spec, CrossAttentionSpec))
    return replace(decoder, outputs={**decoder.outputs, **{f"queries {n}": each for n, each in enumerate(queries)}})


def prefetch_queries(result: PassResult, rows: range, heads: AlignmentHeads) -> None:
    for layer in dict(heads.places):
        result.prefetch(f"queries {layer}", rows)


def read_queries(result: PassResult, row: int, heads: AlignmentHeads) -> NDArray[Any]:
    """[head, `head_dim`]."""
    layers = {layer: result.read(f"queries {layer}", row).reshape(-1, heads.head_dim) for layer in dict(heads.places)}
    return np.stack([layers[layer][head] for layer, head in heads.places])


def with_keys(cross_attention: Graph, heads: AlignmentHeads) -> Graph:
    """With an output for each of the heads, in their order."""
    layers, size = [op.keys for op in cross_attention.ops if isinstance(op, ops.WriteCache)], heads.head_dim
    keys = (
        replace(layers[layer], offset=layers[layer].offset + head * size, width=size) for layer, head in heads.places
    )
    return replace(cross_attention, outputs={f"keys {n}": each for n, each in enumerate(keys)})
