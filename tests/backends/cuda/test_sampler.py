"""The sampling kernel gives the CPU's bits on a GPU."""

import math

import numpy as np
import pytest

from sametoken.backends.cpu.sampler import sample_row
from sametoken.backends.devices import create_backend
from sametoken.backends.interface import Capacity, Span
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings, known, restricted
from tests.backends.cpu.test_sampler import draw_metadata
from tests.support.graphs import Weights, compile_on_rows, new_cache


def result_with(device, logits):
    weights, count = Weights(create_backend(device, threads=1)), len(logits)
    cache = new_cache(weights.backend, [])
    run = compile_on_rows(weights, weights.matrix(logits), lambda graph, x: x, cache, Capacity(64, 1, 64))
    return run([Span(range(count), range(count), 0, [], 0)])


def on_host(logits, metadata):
    """With the mask and the tail applied by NumPy."""
    row = logits[metadata.row]
    return sample_row(row, metadata._replace(row=0, adjusted=restricted(metadata, row), allowed=None, tail=0))


def described(tokens):
    return [token.error or repr(token) for token in tokens]


@pytest.mark.parametrize("width", [77, 4099, pytest.param(151936, marks=pytest.mark.slow_cuda)])
def test_any_settings_give_the_cpus_bits(gpu, width):
    draw = np.random.default_rng(width)
    logits = np.float32(draw.standard_normal((6, width)) * 3)
    logits[1], logits[2], logits[3, : width // 2], logits[4, -1] = logits[1].round(), 0, -np.inf, np.nan
    batch = [draw_metadata(draw, row, logits[row]) for row in draw.integers(6, size=40).tolist()]
    batch = [each._replace(tail=int(draw.choice([0, width - 3, width // 2]))) for each in batch]
    assert described(result_with(gpu, logits).sample(batch)) == described(on_host(logits, each) for each in batch)


def test_a_rank_counts_the_higher_logits(gpu):
    logits = np.float32([np.random.default_rng(0).standard_normal(2000).round(1)])
    metadata = SamplingMetadata(0, SamplingSettings(is_ranked=True), scored_token=7)
    assert result_with(gpu, logits).sample([metadata])[0].rank == 1 + (logits > logits[0, 7]).sum()


@pytest.mark.parametrize(("excess", "token_id", "num_graphs"), [(0.1, 1, 1), (-0.1, 0, 1), (2e-7, 1, 3), (-2e-7, 0, 3)])
def test_only_a_close_tail_is_decided_on_the_host(emulator, excess, token_id, num_graphs):
    result = result_with("cuda", np.float32([[0, *[math.log(0.5) + excess] * 2]]))
    emulator.reset_counts()
    assert result.sample([SamplingMetadata(0, SamplingSettings(), tail=1)])[0].token_id == token_id
    assert emulator.counts["graph_launches"] == num_graphs


@pytest.mark.parametrize("num_earlier", [0, 700])
def test_pending_tokens_are_penalised_like_known_ones(gpu, num_earlier):
    logits = np.float32(np.random.default_rng(0).standard_normal((3, 1500)))
    best, result = logits.argmax(axis=1).tolist(), result_with(gpu, logits)
    pending = result.sample_later([SamplingMetadata(row, SamplingSettings()) for row in (0, 1, 1, 2, 0)], 1500)
    settings = SamplingSettings(1.3, 0.4, 0.27, num_top_logprobs=1500, processed_logprobs=True)
    metadata = SamplingMetadata(0, settings, 6, [*range(num_earlier), best[2], 5, best[0], *pending], {5: 1.5})
    (found,) = result.sample([metadata])
    assert found == on_host(logits, metadata._replace(history=list(map(known, metadata.history))))
    assert list(map(known, pending)) == [best[row] for row in (0, 1, 1, 2, 0)]
