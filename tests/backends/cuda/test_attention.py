"""A GPU's attention has the CPU's bits, and writes the CPU's pages."""

from dataclasses import replace

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cache_spec import PAGE_SIZE, AttentionSpec, CrossAttentionSpec, Heads, pages_for
from sametoken.backends.cuda import attention
from sametoken.backends.graph import Tracer
from sametoken.backends.interface import Capacity, Span
from sametoken.errors import ModelError
from tests.support.graphs import compile_on_inputs, new_cache, run_fixed, same_on_both

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow_cuda


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def relative_bias(weights, heads, reach):
    return ops.RelativeBias(weights.vector(rows(heads.num_heads, len(ops.RelativeBias.offsets(reach))).ravel()), reach)


class Layer:
    """One layer of attention, whose input is rows of queries, keys and values."""

    def __init__(self, weights, heads, capacity, window=None, softcap=None, has_sinks=False, reach=None):
        backend, spec = weights.backend, AttentionSpec("layer", heads, window)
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

    def run(weights):
        outputs, layer = [], Layer(weights, heads, capacity, **options)
        for batch in batches:
            spans = []
            for sequence, (start, count) in enumerate(batch):
                x = np.full((pages_for(start + count) * PAGE_SIZE, layer.width), np.nan, np.float32)
                low = max(start + 1 - (options.get("window") or length), 0)
                x[low : start + count] = rows(start + count - low, layer.width, start + sequence)
                spans.append((sequence, start, x[start : start + count].copy()))
                x[start:] = np.nan
                layer.write(sequence, 0, x)
            outputs.append(layer.attend(*spans))
            assert np.isfinite(outputs[-1]).all()
        return outputs

    return run


# Decoding; a prefill that spans blocks beside drafts; and one long span among enough short ones to be taken in pieces.
SHORT = [[(0, 1), (63, 1), (64, 1), (150, 1)], [(50, 37), (0, 3), (126, 4)], [(190, 5), (3, 1), (17, 1), (70, 1)]]
LONG = [[(1030, 1)], [(700, 1), (5, 1), (511, 1)], [(761, 11), (0, 2)]]
ALL_OPTIONS = {"softcap": 5.0, "has_sinks": True, "reach": 20}
CACHES = ["float16", "int8", pytest.param("float32", marks=slow)]


@pytest.mark.parametrize("kv_dtype", CACHES)
@pytest.mark.parametrize(
    ("heads", "options"),
    [(Heads(6, 2, 64), {}), (Heads(2, 2, 10), {"window": 37}), (Heads(5, 1, 144), {"window": 130, **ALL_OPTIONS})],
    ids=str,
)
def test_short_sequences_have_the_cpus_bits(heads, options, kv_dtype):
    same_on_both(ragged_batches(heads, SHORT, **options), kv_dtype)


@pytest.mark.parametrize("kv_dtype", CACHES)
@pytest.mark.parametrize(
    ("heads", "options"), [(Heads(4, 2, 32), {}), (Heads(3, 1, 22), {"window": 600, **ALL_OPTIONS})], ids=str
)
def test_long_sequences_have_the_cpus_bits(heads, options, kv_dtype):
    same_on_both(ragged_batches(heads, LONG, **options), kv_dtype)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(3, 1, 7),
        Heads(3, 1, 22, 10),
        *(pytest.param(each, marks=slow) for each in (Heads(2, 1, 256), Heads(2, 1, 512), Heads(20, 1, 576, 512))),
        pytest.param(Heads(3, 1, 4096), marks=slow),
    ],
    ids=str,
)
def test_odd_wide_and_latent_heads_have_the_cpus_bits(heads):
    same_on_both(ragged_batches(heads, [[(60, 9), (0, 1)], [(520, 1)]]), "float16")


@pytest.mark.parametrize("kv_dtype", CACHES)
def test_scores_that_do_not_fit_the_workspace_are_computed_twice(kv_dtype, emulator, monkeypatch):
    def count_split_launches():
        emulator.reset_counts()
        same_on_both(ragged_batches(Heads(4, 1, 16), [[(1400, 1)], [(900, 9)]]), kv_dtype)
        return sum(count for name, count in emulator.launches.items() if "attention_outputs" in name)

    assert count_split_launches()
    monkeypatch.setattr(attention, "_MAX_WORKSPACE_FLOATS", 1024)
    assert not count_split_launches()


def test_a_block_of_keys_is_not_looked_up_past_the_page_table():
    """The only sequence's table ends the batch's memory, in the middle of a long block."""
    same_on_both(ragged_batches(Heads(1, 1, 16), [[(520, 1)]]), "float16")


@slow
def test_a_context_of_128k_has_the_cpus_bits():
    same_on_both(ragged_batches(Heads(2, 1, 16), [[(131071, 1)]]), "float16")


@pytest.mark.parametrize("batch", [[(0, 3), (66, 2)], [(600, 1)]], ids=["short", "long"])
@slow
def test_an_output_of_minus_zero_keeps_its_sign(batch):
    """The last key has the smallest negative value, and a weight under a half, so their product rounds to -0."""

    def run(weights):
        layer, spans = Layer(weights, Heads(1, 1, 2), Capacity(8, 2, 608)), []
        for sequence, (start, count) in enumerate(batch):
            x = np.zeros((start + count, 6), np.float32)
            x[:, 0], x[-1, 2], x[-1, 4:] = 1, -9, -1e-45
            layer.write(sequence, 0, x)
            spans.append((sequence, start, x[start:]))
        return layer.attend(*spans)

    last = same_on_both(run)[-1]
    assert not last.any()
    assert np.signbit(last).all()


@pytest.mark.parametrize("kv_dtype", CACHES)
def test_pages_hold_the_cpus_bytes(kv_dtype):
    def run(weights):
        layer = Layer(weights, Heads(2, 2, 40), Capacity(4, 1, 48))
        layer.write(0, 3, rows(41, layer.width))
        views = [layer.cache.storage[0].view(page) for page in range(3)]
        return [
            view.copy() if isinstance(view, np.ndarray) else weights.backend._device.download(view) for view in views
        ]

    assert all(page.any() for page in same_on_both(run, kv_dtype))


@slow
@pytest.mark.parametrize("length", [70, 1500])
def test_an_encoder_of_a_fixed_length_has_the_cpus_bits(length):
    heads = Heads(1, 1, 16)

    def encode(graph, x):
        return graph.bidirectional_attention(graph.split(x, heads.qkv_sizes), heads, 0.3)

    same_on_both(lambda weights: run_fixed(weights, rows(length, 48), encode))


@slow
def test_a_ragged_encoder_and_its_cross_attention_have_the_cpus_bits():
    heads = Heads(2, 2, 12)
    spec, inputs = CrossAttentionSpec("layer", heads, 80, is_ragged=True), [(70, [4, 0, 2, 7, 1]), (5, [3])]

    def run(weights):
        bias, cache = relative_bias(weights, heads, 9), new_cache(weights.backend, [spec], 8)

        def encode(graph, x):
            qkv = graph.split(x, heads.qkv_sizes)
            graph.write_cache(*qkv[1:], spec)
            return graph.bidirectional_attention(qkv, heads, 1.0, bias)

        def attend(operation, width, counts_and_inputs):
            spans = [
                Span(
                    [0] * count, range(count), 0, [[6] * 5], 0, pages, inputs=rows(count, width), encoder_length=length
                )
                for count, (length, pages) in counts_and_inputs
            ]
            return compile_on_inputs(weights, width, operation, cache, Capacity(80, 4, 80))(spans).read(
                "y", slice(None)
            )

        encoded = attend(encode, 72, [(each[0], each) for each in inputs])
        decoders = [(1, inputs[0]), (2, inputs[0]), (1, inputs[1])]
        return encoded, attend(lambda graph, x: graph.paged_attention(x, spec, 0.3), 24, decoders)

    same_on_both(run)


def test_heads_too_wide_for_shared_memory_are_refused():
    with pytest.raises(ModelError, match="too wide for the shared memory"):
        same_on_both(ragged_batches(Heads(1, 1, 16384), [[(0, 1)]]), "float16")
