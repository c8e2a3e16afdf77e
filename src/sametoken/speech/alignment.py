"""When each token was said: transformers' dynamic time warping over the alignment heads' cross-attention.

Products and exponentials run on the CPU backend's kernels. NumPy only compares, and rounds single operations.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.cache_spec import Heads
from ..backends.devices import create_backend
from ..backends.graph import Tracer
from ..backends.interface import Backend
from ..backends.ops import Param
from ..engine.encoder_input import AlignmentHeads
from ..loader.config import Config

_Floats: TypeAlias = NDArray[np.float32]
_USUAL_FILTER_WIDTH = 7
_DIAGONAL, _NEXT_TOKEN, _NEXT_ROW = range(3)


@dataclass(frozen=True)
class Aligner:
    heads: AlignmentHeads
    filter_width: int

    @classmethod
    def read(cls, settings: Config, layers: Sequence[Heads]) -> Self:
        """A checkpoint that names no heads gets all those of the later half of its layers, as in OpenAI's code."""
        every = [[layer, head] for layer, heads in enumerate(layers) for head in range(heads.num_heads)]
        named = settings.items("alignment_heads") or [each for each in every if each[0] >= len(layers) // 2]
        for each in (each for each in named if each not in every):
            settings.refuse(
                f"alignment_heads has {each!r}, which is no layer and head of this decoder. Remove that key"
            )
        if not (width := settings.size("median_filter_width", _USUAL_FILTER_WIDTH)) % 2:
            settings.refuse("median_filter_width must be odd")
        return cls(AlignmentHeads(tuple((int(layer), int(head)) for layer, head in named), layers[0].head_dim), width)

    @staticmethod
    def choices(settings: Config) -> dict[str, Any]:
        """All that a checkpoint sets for it, for a fingerprint."""
        usual = {"alignment_heads": [], "median_filter_width": _USUAL_FILTER_WIDTH}
        return {name: settings.get(name) for name, value in usual.items() if settings.get(name, value) != value}

    def token_ends(self, queries: Sequence[_Floats], keys: Sequence[_Floats], num_rows: int) -> list[int]:
        """The encoder's row at which each token ends, of the first `num_rows`.

        `queries` has those that predicted each token. A token ends where the prediction of the next begins to look.
        """
        if len(queries) < 2:
            return [0] * len(queries)
        by_head, total = np.stack(queries[1:], axis=1), np.zeros((len(queries) - 1, num_rows), np.float32)
        with contextlib.closing(create_backend("cpu", threads=1)) as backend:
            for head_queries, head_keys in zip(by_head, keys, strict=True):
                weights = _attention(backend, head_queries, head_keys)[:, :num_rows]
                total += _median_filtered(_standardized(weights), self.filter_width)
        starts = _first_rows(-total / np.float32(len(keys)))
        return [*starts, starts[-1]]


def _attention(backend: Backend, queries: _Floats, keys: _Floats) -> _Floats:
    matrix, products, sigmoids = Param("keys", keys.shape), Tracer(), Tracer()
    graph = products.finish(y=products.linear(products.input(*queries.shape), matrix))
    scores = backend.compile_fixed(graph, {matrix: backend.load_matrix([keys], bits=32)})(queries)["y"]
    scores = (scores - scores.max(axis=1, keepdims=True)) / math.sqrt(keys.shape[1])
    graph = sigmoids.finish(y=sigmoids.activate(sigmoids.input(*scores.shape), "sigmoid"))
    shares = backend.compile_fixed(graph, {})(scores)["y"]
    powers = shares / (1 - shares)  # a sigmoid's odds are the exponential
    return np.asarray(powers / np.cumsum(powers, axis=1)[:, -1:])


def _standardized(weights: _Floats) -> _Floats:
    """Over the tokens. In float64, whose squares of small weights are not subnormal."""
    centered = weights - functools.reduce(np.add, weights.astype(np.float64)) / len(weights)
    deviations = np.sqrt(functools.reduce(np.add, centered * centered) / len(weights))
    return np.asarray(centered / np.where(deviations > 0, deviations, 1), np.float32)


def _median_filtered(values: _Floats, width: int) -> _Floats:
    """Along each row. Passes of a bubble sort carry the larger half away."""
    if values.shape[1] <= (reach := width // 2):
        return values
    padded = np.pad(values, ((0, 0), (reach, reach)), "reflect")
    left = [padded[:, shift : shift + values.shape[1]] for shift in range(width)]
    for _ in range(reach):
        largest = left.pop()
        for index, each in enumerate(left):
            left[index], largest = np.minimum(each, largest), np.maximum(each, largest)
    return functools.reduce(np.maximum, left)


def _first_rows(costs: _Floats) -> list[int]:
    """Where the cheapest path through [token, row] enters each token. The cells of a diagonal are computed together."""
    num_tokens, num_rows = costs.shape
    skewed = np.full((num_tokens + num_rows + 1, num_tokens + 1), np.inf, np.float32)
    for token, row in enumerate(costs, 1):
        skewed[token + 1 : token + 1 + num_rows, token] = row
    skewed[0, 0], moves = 0, np.zeros(skewed.shape, np.int8)
    for at in range(2, len(skewed)):
        both, next_token, next_row = skewed[at - 2, :-1], skewed[at - 1, :-1], skewed[at - 1, 1:]
        is_diagonal = both < np.minimum(next_token, next_row)
        is_next_token = next_token < np.minimum(both, next_row)
        moves[at, 1:] = np.where(is_diagonal, _DIAGONAL, np.where(is_next_token, _NEXT_TOKEN, _NEXT_ROW))
        skewed[at, 1:] += np.where(is_diagonal, both, np.where(is_next_token, next_token, next_row))
    starts, token, row = [0] * num_tokens, num_tokens, num_rows
    while token and row:
        starts[token - 1], move = row - 1, int(moves[token + row, token])
        token, row = token - (move != _NEXT_ROW), row - (move != _NEXT_TOKEN)
    return starts
