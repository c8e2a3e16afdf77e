"""Experts whose gates and ups have different types, and so are separate products."""

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cpu import products
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.tuning.candidates import Split
from sametoken.backends.graph import Tracer
from sametoken.utils.floats import BFLOAT16, FLOAT16, FLOAT32
from tests.backends.cpu.test_scaled_blocks import random_matrix
from tests.support.graphs import Weights

SIZE = 128
UP, UP_AS_FLOATS = random_matrix("fp8_128", SIZE, SIZE)


def random_floats(dtype, num_rows=SIZE):
    return np.random.default_rng(0).standard_normal((num_rows, SIZE), np.float32).astype(dtype).astype(FLOAT32)


def run_experts(gates, up):
    """Each row goes through every expert."""
    backend, graph, count = CpuBackend(1), Tracer(), len(gates)
    weights, x = Weights(backend), graph.input(3, SIZE)
    gate_up = weights.matrix(*(part for gate in gates for part in (gate, up)))
    down = weights.matrix(*[random_floats(BFLOAT16)] * count)
    logits, routes = graph.split(x, (count, SIZE - count))[0], ops.Tensor.new(x.rows, 2 * count)
    graph.record(ops.Route(routes, logits, ops.Routing(count), None, None))
    out = ops.Tensor.new(x.rows, SIZE)
    y = graph.record(ops.Experts(out, x, routes, count, gate_up, None, down, None, "silu", True))
    result = backend.compile_fixed(graph.finish(y=y), weights)(random_floats(FLOAT32, 3))["y"].copy()
    backend.close()
    assert np.isfinite(result).all()
    return result


@pytest.mark.parametrize("first", [BFLOAT16, FLOAT16], ids=str)
def test_each_experts_floats_may_be_held_in_another_type(first):
    gates = [random_floats(dtype) for dtype in (first, FLOAT32, FLOAT16, BFLOAT16)]
    assert np.array_equal(run_experts(gates, UP), run_experts(gates, UP_AS_FLOATS))


def test_the_tuner_may_cut_gates_and_ups_differently(monkeypatch):
    def plan_for(multiplier, num_threads, tuned=products.plan_for):
        split = Split(tasks_per_thread=1, max_part_width=32 if multiplier.type_name == "fp8" else SIZE)
        return tuned(multiplier, num_threads)._replace(split=split)

    gates = [random_floats(FLOAT32)] * 2
    expected = run_experts(gates, UP_AS_FLOATS)
    monkeypatch.setattr(products, "plan_for", plan_for)
    assert np.array_equal(run_experts(gates, UP), expected)
