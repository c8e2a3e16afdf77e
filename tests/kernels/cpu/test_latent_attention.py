"""Attention to a cache whose values are a part of its keys, and the products for each head around it."""

from dataclasses import replace

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cache_spec import PAGE_SIZE, AttentionSpec, CacheLayout, Heads
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Span
from tests.support.graphs import Weights, compile_on_rows, new_cache, self_attention

RANDOM = np.random.default_rng(0)
LENGTH, PAGES = 150, [9, 2, 63, 0, 30, 31, 5, 6, 40, 11]


def compiled(weights, x, operation, spec):
    """Token i stands for row i of `x`."""
    cache = new_cache(weights.backend, [spec])
    run = compile_on_rows(weights, weights.matrix(x), operation, cache, Capacity(len(x), 4, 1024))
    return lambda *spans: run(spans).read("logits", slice(None))


def latent_attention(heads):
    spec = AttentionSpec("layer", heads)

    def operation(graph, x):
        queries, keys = graph.split(x, heads.qkv_sizes[:2])
        graph.write_cache(keys, replace(keys, width=heads.value_dim), spec)
        return graph.paged_attention(queries, spec, 0.1)

    return operation, spec


def span(first, end, pages=PAGES):
    return Span(range(first, end), range(first, end), first, [pages], 0)


@pytest.mark.parametrize("kv_dtype", ["float32", "float16"])
@pytest.mark.parametrize("heads", [Heads(3, 1, 22, 10), Heads(20, 1, 232, 200)], ids=str)
def test_a_latent_cache_gives_the_bits_of_an_ordinary_one_that_holds_its_keys_twice(heads, kv_dtype):
    x = RANDOM.standard_normal((2 * LENGTH, sum(heads.qkv_sizes[:2])), np.float32)
    x[LENGTH:] = np.nan
    twice, ordinary = np.hstack([x, x[:, -heads.head_dim :]]), self_attention(replace(heads, latent_dim=None), 0.1)
    whole = compiled(Weights(CpuBackend(1, kv_dtype)), twice, *ordinary)(span(0, LENGTH))
    expected = whole.reshape(LENGTH, heads.num_heads, -1)[..., : heads.value_dim].reshape(LENGTH, -1)
    assert np.isfinite(expected).all()
    for num_threads, chunk in ((1, LENGTH), (1, 7), (3, 1)):  # three threads split a tile's keys, and then its columns
        backend = CpuBackend(num_threads, kv_dtype)
        run = compiled(Weights(backend), x, *latent_attention(heads))
        run(span(0, LENGTH)._replace(token_ids=range(LENGTH, 2 * LENGTH)))  # leaves NaN in every slot
        starts = [0, *range(120, LENGTH, chunk)] if chunk == 1 else range(0, LENGTH, chunk)
        outputs = [run(span(*ends)) for ends in zip(starts, [*starts[1:], LENGTH], strict=True)]
        assert np.array_equal(np.concatenate(outputs), expected)
        branch = [*PAGES[:8], 50, 51]  # a second sequence, which shares a query tile and a prefix with the first
        run(span(128, 140, branch))
        assert np.array_equal(run(span(149, 150), span(140, 142, branch)), expected[[149, 140, 141]])
        backend.close()


@pytest.mark.parametrize(("kv_dtype", "item_bytes"), [("float32", 4), ("float16", 2)])
def test_a_token_takes_its_latent_and_its_rotary_key_once_in_each_layer(kv_dtype, item_bytes):
    backend = CpuBackend(1, kv_dtype)
    (group,) = CacheLayout(AttentionSpec(str(index), Heads(16, 1, 576, 512)) for index in range(27)).groups
    used = 27 * PAGE_SIZE * 576 * item_bytes
    assert len(backend.view_page(backend.allocate_pages(group, 2), 1)) == used
    assert used < backend.page_bytes(group) < 1.03 * used


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("outputs", "inputs", "num_appended"), [(21, 7, 6), (64, 160, 0)])
def test_each_head_gets_the_bits_of_an_ordinary_product_with_its_own_matrix(outputs, inputs, num_appended, bits):
    weights, num_heads, spec = Weights(CpuBackend(2)), 3, AttentionSpec("layer", Heads(1, 1, 2))
    x = RANDOM.standard_normal((101, num_heads * (inputs + num_appended)), np.float32)
    matrices = RANDOM.standard_normal((num_heads, outputs, inputs), np.float32)
    stack = weights.matrix(*np.pad(matrices, ((0, 0), (0, -outputs % ops.EXPERT_ALIGNMENT), (0, 0))), bits=bits)

    def by_head(graph, x):
        x, appended = graph.split(x, (num_heads * inputs, num_heads * num_appended))
        out = ops.Tensor.new(x.rows, num_heads * outputs + appended.width)
        return graph.record(ops.HeadLinear(out, x, stack, num_heads, appended if num_appended else None))

    def product(columns, matrix):
        weight = weights.matrix(matrix, bits=bits)
        return compiled(weights, columns.copy(), lambda graph, x: graph.linear(x, weight), spec)(span(0, len(x)))

    own, appended = (np.split(each, num_heads, 1) for each in np.split(x, [num_heads * inputs], 1))
    expected = np.hstack([part for h in range(num_heads) for part in (product(own[h], matrices[h]), appended[h])])
    run = compiled(weights, x, by_head, spec)
    for num_rows in (len(x), 1, 5):
        assert np.array_equal(run(span(0, num_rows)), expected[:num_rows])
    weights.backend.close()
