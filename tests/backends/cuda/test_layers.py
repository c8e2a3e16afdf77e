"""The row-wise kernels, routing and scans give the CPU's bits on a GPU."""

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.interface import Span
from tests.support.graphs import compile_on_inputs, run_fixed, same_on_both

pytestmark = pytest.mark.gpu


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("width", "group"), [(5, 5), (1100, 1100), (72, 24), (600, 200)])
def test_norms(width, group):
    def run(weights):
        norm = weights.vector(normal(group)), weights.vector(normal(group) + 1), 0.01
        return run_fixed(weights, normal(3, width), lambda graph, x: graph.norm(x, *norm, centered=True))

    same_on_both(run)


def test_rope():
    def run(weights):
        x = normal(3, 120)
        rope = ops.Rope(tuple(np.geomspace(1, 1e-4, 18)))
        forward = compile_on_inputs(
            weights, 120, lambda graph, x: graph.concat(graph.rope(x, 40, rope), graph.activate(x, "silu", x))
        )
        return forward([Span([0] * 3, [0, 5, 99999], 0, [], 0, inputs=x)]).read("y", slice(None))

    same_on_both(run)
