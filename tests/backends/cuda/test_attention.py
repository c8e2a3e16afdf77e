"""A GPU's attention has the CPU's bits, and writes the CPU's pages."""

from dataclasses import replace

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cache_spec import PAGE_SIZE, AttentionSpec, CrossAttentionSpec, Heads, pages_for
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cuda import attention
from sametoken.backends.cuda.backend import CudaBackend
from sametoken.backends.graph import Tracer
from sametoken.backends.interface import Capacity, Span
from sametoken.errors import ModelError
from tests.support.graphs import Weights, new_cache

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow_cuda


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def assert_same_bits(run, kv_dtype="float16"):
    """`run(backend)` gives arrays. Returns the CPU's."""
    results = []
    for backend in (CpuBackend(1, kv_dtype), CudaBackend("cuda", kv_dtype, 1)):
        results.append(list(run(backend)))
        backend.close()
    for expected, found in zip(*results, strict=True):
        if expected.dtype == np.float32:  # devices differ in the bits of a NaN
            expected, found = (np.where(np.isnan(each), np.nan, each).view(np.uint32) for each in (expected, found))
        np.testing.assert_array_equal(found, expected)
    return results[0]


def relative_bias(weights, heads, reach):
    return ops.RelativeBias(weights.vector(rows(heads.num_heads, len(ops.RelativeBias.offsets(reach))).ravel()), reach)


class Layer:
    """One layer of attention, whose input is rows of queries, keys and values."""

    def __init__(self, backend, heads, capacity, window=None, softcap=None, has_sinks=False, reach=None):
        weights, spec = Weights(backend), AttentionSpec("layer", heads, window)
        sinks = weights.vector(3 * rows(1, heads.num_heads)[0]) if has_sinks else None
        bias = reach and relative_bias(weights, heads, reach)
        num_pages = pages_for(capacity.sequence_length)
        self.cache = new_cache(backend, [spec], capacity.num_sequences * num_pages)
        self.tables = np.random.default_rng(1).permutation(capacity.num_sequences * num_pages).reshape(-1, num_pages)
        self.width = sum(heads.qkv_sizes)

        def compiled(attends, num_rows):
            graph = Tracer()
            queries, keys, values = graph.split(graph.input("tokens", self.width), heads.qkv_sizes)
            graph.write_cache(keys, replace(keys, width=heads.value_dim) if heads.latent_dim else values, spec)
            y = graph.paged_attention(queries, spec, 0.3, softcap, sinks, bias) if attends else queries
            return backend.compile(graph.finish(y=y), weights, self.cache, replace(capacity, num_rows=num_rows))

        self._attend, self._write = compiled(True, capacity.num_rows), compiled(False, capacity.sequence_length)

    def _span(self, sequence, start, x):
        indices = range(start, start + len(x))
        return Span([0] * len(x), indices, start, [self.tables[sequence].tolist()], 0, inputs=x)

    def write(self, sequence, start, x):
        self._write([self._span(sequence, start, x)])

    def attend(self, *spans):
        """Each span is a sequence's number, its start and its rows."""
        return self._attend([self._span(*span) for span in spans]).read("y", slice(None))


def ragged_batches(heads, batches, **options):
    """A batch lists each sequence's start and its number of rows. Every slot that no row sees holds NaN."""
    length = max(start + count for batch in batches for start, count in batch)
    capacity = Capacity(max(sum(count for _, count in batch) for batch in batches), max(map(len, batches)), length)
    capacity = replace(capacity, num_rows=2 * capacity.num_rows, sequence_length=pages_for(length) * PAGE_SIZE)

    def run(backend):
        layer = Layer(backend, heads, capacity, **options)
        for batch in batches:
            spans = []
            for sequence, (start, count) in enumerate(batch):
                x = np.full((pages_for(start + count) * PAGE_SIZE, layer.width), np.nan, np.float32)
                low = max(start + 1 - (options.get("window") or length), 0)
                x[low : start + count] = rows(start + count - low, layer.width, start + sequence)
                spans.append((sequence, start, x[start : start + count].copy()))
                x[start:] = np.nan
                layer.write(sequence, 0, x)
            y = layer.attend(*spans)
            assert np.isfinite(y).all()
            yield y

    return run


# Decoding; a prefill that spans blocks beside drafts; and one long span among enough short ones to be taken in pieces.
SHORT = [[(0, 1), (63, 1), (64, 1), (150, 1)], [(50, 37), (0, 3), (126, 4)], [(190, 5), (3, 1), (17, 1), (70, 1)]]
LONG = [[(1030, 1)], [(700, 1), (5, 1), (511, 1)], [(761, 11), (0, 2)]]
ALL_OPTIONS = {"softcap": 5.0, "has_sinks": True, "reach": 20}
CACHES = ["float16", pytest.param("int8", marks=slow), pytest.param("float32", marks=slow)]


@pytest.mark.parametrize("kv_dtype", CACHES)
@pytest.mark.parametrize(
    ("heads", "options"),
    [(Heads(6, 2, 64), {}), (Heads(2, 2, 10), {"window": 37}), (Heads(5, 1, 144), {"window": 130, **ALL_OPTIONS})],
    ids=str,
)
def test_short_sequences_have_the_cpus_bits(heads, options, kv_dtype):
    assert_same_bits(ragged_batches(heads, SHORT, **options), kv_dtype)


@pytest.mark.parametrize("kv_dtype", CACHES)
@pytest.mark.parametrize(
    ("heads", "options"), [(Heads(4, 2, 32), {}), (Heads(3, 1, 22), {"window": 600, **ALL_OPTIONS})], ids=str
)
def test_long_sequences_have_the_cpus_bits(heads, options, kv_dtype):
    assert_same_bits(ragged_batches(heads, LONG, **options), kv_dtype)
