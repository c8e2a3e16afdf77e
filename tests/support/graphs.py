"""Small graphs for the tests of kernels."""

import numpy as np

from sametoken.backends.cache_spec import AttentionSpec, CacheLayout
from sametoken.backends.graph import Tracer, keep_logit_rows
from sametoken.backends.interface import KVCache
from sametoken.backends.ops import Param
from sametoken.utils.weight_types import block_type_of


class Weights(dict):
    """Loads arrays into a backend, and gives the `Param` that stands for each."""

    def __init__(self, backend):
        self.backend = backend

    def matrix(self, *parts, bits=None):
        kind = block_type_of(parts[0])
        num_inputs = parts[0].shape[1] * (kind.num_weights if kind else 1)
        return self._add(self.backend.load_matrix(parts, bits=bits), (sum(map(len, parts)), num_inputs))

    def vector(self, values):
        return self._add(self.backend.load_vector(values), np.shape(values))

    def _add(self, loaded, shape):
        self[param := Param(str(len(self)), shape)] = loaded
        return param


def new_cache(backend, specs, num_pages=64):
    layout = CacheLayout(specs)
    return KVCache.allocate(backend, layout, [num_pages] * len(layout.groups))


def compile_on_rows(weights, table, operation, cache, capacity, *, logit_rows_only=False):
    """Token i stands for row i of the table. The operation's result is the output called "logits"."""
    tracer = Tracer()
    graph = tracer.finish(logits=operation(tracer, tracer.embed(table)))
    return weights.backend.compile(keep_logit_rows(graph) if logit_rows_only else graph, weights, cache, capacity)


def self_attention(heads, scale, window=None):
    """An operation on rows of queries, keys and values, and its cache spec."""
    spec = AttentionSpec("layer", heads, window)

    def operation(graph, x):
        queries, keys, values = graph.split(x, heads.qkv_sizes)
        graph.write_cache(keys, values, spec)
        return graph.paged_attention(queries, spec, scale)

    return operation, spec
