"""Small graphs for the tests of kernels."""

from contextlib import closing

import numpy as np

from sametoken.backends.cache_spec import AttentionSpec, CacheLayout
from sametoken.backends.devices import create_backend
from sametoken.backends.graph import Tracer, keep_logit_rows
from sametoken.backends.interface import Capacity, KVCache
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


def new_cache(backend, specs, num_pages=64, num_slots=0):
    layout = CacheLayout(specs)
    return KVCache.allocate(backend, layout, [num_pages] * len(layout.groups), num_slots)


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


def assert_same_bits(actual, expected):
    """Of arrays, or of lists or dicts of them. Any NaN equals any other, since devices differ in the NaNs they make."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[name] for name in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = (np.where(each != each, 1, each).astype(each.dtype).view(f"u{each.itemsize}") for each in (actual, expected))
    differs = np.not_equal(*bits) | ((actual != actual) != (expected != expected))
    assert not differs.any(), (
        f"{differs.sum()} of {differs.size} differ, first at {np.argwhere(differs)[0]}: "
        f"{actual[differs][0]!r} is not {expected[differs][0]!r}"
    )


def same_on_both(run, kv_dtype="float32"):
    """Calls `run(weights)` with a CPU's backend and with a GPU's, and returns the results if their bits are the same.

    The test needs the fixture `gpu`. Draw random inputs outside `run`, or from a generator that it seeds.
    """
    results = []
    for device in ("cpu", "cuda"):
        with closing(create_backend(device, kv_dtype, threads=1)) as backend:
            results.append(run(Weights(backend)))
    assert_same_bits(results[1], results[0])
    return results[0]


def trace(operation, num_rows, width):
    tracer = Tracer()
    outputs = operation(tracer, tracer.input(num_rows, width))
    return tracer.finish(**(outputs if isinstance(outputs, dict) else {"y": outputs}))


def run_fixed(weights, x, operation):
    """`operation(graph, x)` returns a tensor or a dict of them. The result is an array or a dict of them."""
    outputs = weights.backend.compile_fixed(trace(operation, *x.shape), weights)(np.float32(x))
    return outputs["y"] if list(outputs) == ["y"] else outputs


def compile_on_inputs(weights, width, operation, cache=None, capacity=None):
    """A pass whose spans bring their rows as `inputs`, so it needs no embedding. A lone output is called "y"."""
    graph, cache = trace(operation, "tokens", width), cache or new_cache(weights.backend, [])
    return weights.backend.compile(graph, weights, cache, capacity or Capacity(256, 8, 1024))
