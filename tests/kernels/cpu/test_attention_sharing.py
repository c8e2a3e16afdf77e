"""Attention has the same bits when sequences share a query tile, and when threads share a head."""

import numpy as np
import pytest

from sametoken.backends.cache_spec import Heads
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Span
from tests.support.graphs import Weights, compile_on_rows, new_cache, self_attention

# For each sequence: its pages in common with the first, its length before the step, and its rows in the step.
SEQUENCES = [(12, 200, 1), (12, 192, 3), (11, 215, 1), (9, 150, 8), (12, 230, 2), (0, 140, 1), (0, 20, 2)]
MAX_LENGTH = 240


def run_step(heads, window, kv_dtype, num_threads, batches):
    """Each sequence's outputs, and the number of query tiles in each batch."""
    backend = CpuBackend(num_threads, kv_dtype)
    weights, (operation, spec) = Weights(backend), self_attention(heads, 0.3, window)
    x = np.random.default_rng(0).standard_normal((len(SEQUENCES) * MAX_LENGTH, sum(heads.qkv_sizes)), np.float32)
    capacity = Capacity(MAX_LENGTH, len(SEQUENCES), MAX_LENGTH)
    run = compile_on_rows(weights, weights.matrix(x), operation, new_cache(backend, [spec], 128), capacity)
    spans, outputs, num_tiles = [], [], []
    for number, (num_shared, length, count) in enumerate(SEQUENCES):
        pages = [page + (15 * number if page >= num_shared else 0) for page in range(15)]
        start, ids = 16 * num_shared * bool(number), range(number * MAX_LENGTH, (number + 1) * MAX_LENGTH)
        if start < length:
            run([Span(ids[start:length], range(start, length), start, [pages], 0)])
        spans.append(Span(ids[length : length + count], range(length, length + count), length, [pages], 0))
    for batch in batches:
        outputs.append(run([spans[number] for number in batch]).read("logits", slice(None)))
        num_tiles.append(run._batch.arrays(run._batch.block).query_tiles[heads.queries_per_kv].count[0])
    backend.close()
    return np.concatenate(outputs), num_tiles


ALONE = [[number] for number in range(len(SEQUENCES))]


@pytest.mark.parametrize("kv_dtype", ["float32", "int8"])
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("heads", [Heads(2, 2, 64), Heads(6, 2, 10), Heads(14, 1, 80)], ids=str)
def test_sharing_changes_no_bit(heads, window, kv_dtype):
    expected, _ = run_step(heads, window, kv_dtype, 1, ALONE)
    assert np.isfinite(expected).all()
    for num_threads, batches in ((1, [range(7)]), (5, ALONE), (24, [range(2), range(2, 7)]), (64, [range(7)])):
        assert np.array_equal(run_step(heads, window, kv_dtype, num_threads, batches)[0], expected)


def test_neighbours_with_a_common_prefix_share_a_tile():
    assert run_step(Heads(2, 2, 64), None, "float32", 1, [range(5), range(4, 7)])[1] == [1, 3]
