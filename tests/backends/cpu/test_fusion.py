"""A fused product has the bits of its ops run one by one."""

from unittest import mock

import numpy as np
import pytest

from sametoken.backends import fusion, ops
from sametoken.backends.cache_spec import AttentionSpec, Heads
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.graph import Tracer
from sametoken.backends.interface import Capacity, Span
from sametoken.loader.locate import open_checkpoint
from sametoken.models.families import build_model
from tests.support.graphs import Weights, new_cache

RANDOM = np.random.default_rng(0)
NUM_ROWS = 270  # more than a task has


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def mlp(weights, width, hidden, bits, is_gated):
    """Its graph, with every value as an output."""
    tracer, up_width = Tracer(), hidden * (1 + is_gated)
    x = tracer.embed(weights.matrix(normal(NUM_ROWS, width)))
    normed = tracer.norm(x, weights.vector(normal(width)), weights.vector(normal(width)), 1e-5, centered=not is_gated)
    up = tracer.linear(normed, weights.matrix(normal(up_width, width), bits=bits), weights.vector(normal(up_width)))
    first, *second = tracer.split(up, [hidden] * (1 + is_gated))
    activated = tracer.activate(first, "silu" if is_gated else "gelu", *second)
    down = tracer.linear(activated, weights.matrix(normal(width, hidden), bits=bits))
    return tracer.finish(result=tracer.add(x, down), normed=normed, up=up, activated=activated, down=down)


def kinds(graph):
    with mock.patch.object(fusion, "can_gate", return_value=True):
        return [type(op).__name__ for op in fusion.fuse_products(graph, {}).ops]


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("num_threads", [1, 16])
@pytest.mark.parametrize(
    ("width", "hidden", "is_gated"), [(72, 2208, True), (2090, 64, True), (40, 50, True), (70, 300, False)]
)
def test_fusion_changes_no_bit(width, hidden, is_gated, num_threads, bits):
    backend = CpuBackend(num_threads)
    weights, cache = Weights(backend), new_cache(backend, [AttentionSpec("layer", Heads(1, 1, 2))])
    graph, capacity = mlp(weights, width, hidden, bits, is_gated), Capacity(NUM_ROWS, 1, NUM_ROWS)
    apart, fused = (backend.compile(each, weights, cache, capacity) for each in (graph, graph.select("result")))
    assert kinds(graph) == ["Embed", "Norm", "FusedLinear", "Activate", "FusedLinear", "Add"]
    assert kinds(graph.select("result")) == ["Embed", "FusedLinear", "FusedLinear"]
    for count in (1, 7, NUM_ROWS):
        spans = [Span(range(count), range(count), 0, [range(64)], 0)]
        assert np.array_equal(fused(spans).read("result", slice(None)), apart(spans).read("result", slice(None)))
    backend.close()


def test_a_value_that_is_read_twice_is_kept():
    tracer, matrix = Tracer(), ops.Param("matrix", (8, 8))
    normed = tracer.norm(tracer.input(3, 8), ops.Param("norm", (8,)), None, 1e-5, centered=False)
    a, b = tracer.linear(normed, matrix), tracer.linear(normed, matrix)
    graph = tracer.finish(out=tracer.add(tracer.activate(a, "relu"), tracer.add(a, b)))
    assert kinds(graph) == ["Norm", "FusedLinear", "Activate", "FusedLinear", "Add"]


def test_a_llama_layer_has_no_norm_activation_or_addition_of_its_own(checkpoint):
    graph = build_model(open_checkpoint(checkpoint("llama")).config).graph.select("logits")
    assert not {"Norm", "Activate", "Add"} & set(kinds(graph))
