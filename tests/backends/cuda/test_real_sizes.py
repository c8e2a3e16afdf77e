"""What real models meet and tiny ones do not: an H100's grids, large tables, and buffers that were used before."""

import numpy as np
import pytest

from sametoken.backends import lowering, ops
from sametoken.backends.cache_spec import Heads
from sametoken.backends.cuda.device import find_gpu
from sametoken.backends.cuda.memory import DeviceArray
from sametoken.backends.interface import Capacity, Span
from tests.backends.cuda.test_attention import ragged_batches
from tests.backends.cuda.test_products import BITS, normal, random_part
from tests.support.gpu_schedules import large_gpu
from tests.support.graphs import compile_on_rows, new_cache, run_fixed, same_on_both

pytestmark = [pytest.mark.gpu, pytest.mark.slow_cuda]


@pytest.fixture(autouse=True)
def used_buffers_on_a_large_gpu(monkeypatch):
    """A GPU's buffers and workspaces start as NaN, so a kernel that counts on their zeros gives other bits."""
    plan_buffers = lowering.plan_buffers

    def plan_used_buffers(*arguments):
        plan = plan_buffers(*arguments)
        for memory in {each for each in plan.values() if isinstance(each, DeviceArray)}:
            devices[-1].upload(np.full(memory.shape, np.nan, np.float32), memory)
        return plan

    def find_and_note(name):
        devices.append(find_gpu(name))
        return devices[-1]

    devices = []
    monkeypatch.setattr("sametoken.backends.cuda.backend.find_gpu", find_and_note)
    monkeypatch.setattr(lowering, "plan_buffers", plan_used_buffers)
    with large_gpu():
        yield


@pytest.mark.parametrize("kind", ["bfloat16", "int4"])
def test_a_large_vocabulary_has_the_cpus_bits(kind):
    """Its product has more tiles than the grid has blocks."""
    part, ids = random_part(kind, 2**18 + 5, 21), [2**18 + 4, 2**16, 0]

    def run(weights):
        table, cache = weights.matrix(part, bits=BITS.get(kind)), new_cache(weights.backend, [])
        forward = compile_on_rows(weights, table, lambda graph, x: graph.linear(x, table), cache, Capacity(3, 1, 16))
        return forward([Span(ids, range(3), 0, [], 3)]).read("logits", slice(None))

    assert np.isfinite(same_on_both(run)).all()


@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0"])
@pytest.mark.parametrize("num_rows", [1, 70])
def test_hundreds_of_experts_have_the_cpus_bits(kind, num_rows):
    count, top_k, size = 512, 10, 32

    def run(weights):
        gate_up, down = (weights.matrix(random_part(kind, count * each, size)) for each in (2 * size, size))

        def layer(graph, x):
            logits, x = graph.split(x, (count, size))
            routes = graph.record(ops.Route(ops.Tensor.new(x.rows, 2 * top_k), logits, ops.Routing(top_k), None, None))
            out = ops.Tensor.new(x.rows, size)
            return graph.record(ops.Experts(out, x, routes, count, gate_up, None, down, None, "silu", True))

        x = normal(num_rows, count + size)
        x[:, count - 1] = 9  # every row takes the last expert, whose weights end their allocation
        return run_fixed(weights, x, layer)

    assert np.isfinite(same_on_both(run)).all()


@pytest.mark.parametrize("kv_dtype", ["float16", "int8"])
def test_attention_in_many_splits_has_the_cpus_bits(kv_dtype):
    """A short sequence beside a long one leaves most of its splits without a key."""
    same_on_both(ragged_batches(Heads(7, 1, 80), [[(2100, 1), (3, 1)], [(600, 6)]], window=2050), kv_dtype)
