"""The row-wise kernels, routing, experts and scans give the CPU's bits on a GPU."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cache_spec import ConvStateSpec, MatrixStateSpec
from sametoken.backends.cpu.program import Program as CpuProgram
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.cuda.device import find_gpu
from sametoken.backends.cuda.program import Program
from sametoken.backends.graph import Tracer, keep_logit_rows
from sametoken.backends.interface import NO_SLOT, Capacity, Span, StateSpan
from sametoken.backends.ops import ExpertGroups, Routing, Tensor
from sametoken.backends.steps import BatchSize, Count, Step
from sametoken.kernels.activations import ACTIVATIONS
from sametoken.kernels.experts import sort_pairs
from tests.support.graphs import assert_same_bits, compile_on_inputs, new_cache, run_fixed, same_on_both

pytestmark = pytest.mark.gpu

UNUSUAL = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-39, 3e38, -87.0, 89.0, 25.0])


@pytest.fixture(autouse=True, params=[None, (1, 1, 1), (2, 3, 1), (3, 8, 5)], ids=["usual", "one", "small", "large"])
def grid(request, monkeypatch):
    """Each test runs with the usual grids, and with so many tasks at once by so many lane groups by so many blocks."""
    usual = Program._grid_of_groups

    def fixed(program, step, num_tasks):
        num_columns, height, num_rows = request.param
        shape = (num_columns, num_rows, 1), (16, height, 1)
        if not step.kernel.has_prange:
            shape = (num_columns * num_rows, 1, 1), (16, 1, height)
        assert np.prod(request.param) * -(-step.scratch_floats // 16) * 16 <= len(program._scratch)
        return shape

    monkeypatch.setattr(Program, "_grid_of_groups", fixed if request.param else usual)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def mixed(num_rows, width):
    """Normal values, but the second row has every unusual one, and the third is subnormal."""
    x = normal(num_rows, width) * 3
    x[1:2, ::2] = np.resize(UNUSUAL, -(-width // 2))
    x[2:3] *= np.float32(1e-40)
    return x


def columns(graph, x, *widths):
    """Views that start at an odd column. The input has 3 more columns than they have."""
    return graph.split(x, (3, *widths))[1:]


def run_rows(forward, x, positions):
    return forward([Span([0] * len(x), positions, 0, [], 0, inputs=x)])


@pytest.mark.parametrize(("num_rows", "width"), [(1, 1), (1, 333), (7, 37), (40, 16)])
def test_elementwise_ops(num_rows, width):
    def operation(graph, x, vector):
        a, b, column = columns(graph, x, width, width, 1)
        return {
            **{name: graph.activate(a, name) for name in ACTIVATIONS},
            "gated": graph.activate(a, "silu", b),
            "sum": graph.add(a, b),
            "biased": graph.add(a, vector),
            "scaled": graph.scale(a, 0.3),
            "product": graph.multiply(a, b),
            "by column": graph.multiply(a, column),
            "by vector": graph.multiply(a, vector),
            "joined": graph.concat(b, a),
            "windows": graph.im2col(a, 1),
            "strided windows": graph.im2col(a, 2),
        }

    def run(weights):
        vector = weights.vector(normal(width))
        return run_fixed(weights, x, lambda graph, x: operation(graph, x, vector))

    x = mixed(num_rows, 2 * width + 4)
    outputs, a, b = same_on_both(run), x[:, 3 : 3 + width], x[:, 3 + width : -1]
    padded = np.pad(a, ((1, 1), (0, 0)))
    assert_same_bits(outputs["joined"], np.hstack([b, a]))
    assert_same_bits(outputs["windows"], np.hstack([padded[:-2], a, padded[2:]]))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("num_rows", "num_groups", "width"), [(4, 1, 5), (1, 1, 1100), (5, 7, 24), (4, 3, 200)])
def test_norms(num_rows, num_groups, width, centered):
    def run(weights):
        norm = weights.vector(normal(width)), weights.vector(normal(width, seed=1)) if centered else None, 1e-6
        return run_fixed(
            weights,
            mixed(num_rows, num_groups * width + 3),
            lambda graph, x: graph.norm(*columns(graph, x, num_groups * width), *norm, centered=centered),
        )

    assert np.isfinite(same_on_both(run)[0]).all()


@pytest.mark.parametrize(("num_heads", "head_dim", "num_pairs"), [(1, 2, 1), (3, 43, 3), (9, 72, 36), (2, 150, 50)])
def test_ops_that_depend_on_the_position(num_heads, head_dim, num_pairs):
    rope, width = ops.Rope(tuple(np.geomspace(1, 1e-4, num_pairs)), 1.1), num_heads * head_dim
    x, positions = mixed(6, width + 3), [5, 1, 77, 0, 131071, 2**24 - 1]

    def operation(graph, x):
        turned = graph.rope(*columns(graph, x, width), head_dim, rope)
        return graph.record(ops.ScaleByPosition(Tensor.new("tokens", width), turned, 2**16, tuple(range(1, 257))))

    def run(weights):
        forward = compile_on_inputs(weights, width + 3, operation)
        return [run_rows(forward, x[:count], positions[:count]).read("y", slice(None)) for count in (6, 1)]

    same_on_both(run)


def test_gathering_the_rows_that_need_logits():
    def run(weights):
        graph = Tracer()
        gathering = keep_logit_rows(graph.finish(y=columns(graph, graph.input("tokens", 53), 50)[0]))
        forward = weights.backend.compile(gathering, weights, new_cache(weights.backend, []), Capacity(16, 4, 16))
        spans = [Span([0] * 3, range(3), 0, [], count, inputs=rows) for count, rows in enumerate(np.split(x, 3))]
        return forward(spans).read("y", slice(None))

    x = mixed(9, 53)
    assert_same_bits(same_on_both(run), x[[5, 7, 8], 3:])


@pytest.mark.parametrize("num_heads", [3, 32, 45])
def test_discretizing(num_heads):
    def run(weights):
        vectors = (weights.vector(normal(num_heads, seed=seed)) for seed in range(2))

        def operation(graph, x):
            out = Tensor.new(x.rows, 2 * num_heads)
            return graph.record(ops.Discretize(out, *columns(graph, x, num_heads), *vectors, (0.01, 50.0)))

        return run_fixed(weights, mixed(4, num_heads + 3), operation)

    same_on_both(run)


@pytest.mark.parametrize(
    ("num_experts", "routing", "has_vectors"),
    [
        (256, Routing(8, "sigmoid", True, 2.5, 1e-20, ExpertGroups(8, 4, 2)), True),
        (160, Routing(6, "softmax", False, 16.0, groups=ExpertGroups(8, 3, 1)), False),
        (38, Routing(6, "softmax", False, groups=ExpertGroups(19, 3, 2)), True),
        (300, Routing(22), False),
        (5, Routing(5, "sigmoid"), False),
    ],
)
def test_routing(num_experts, routing, has_vectors):
    x = mixed(7, num_experts + 3)
    x[3], x[4], x[5] = x[3].round(), np.nan, -np.inf  # ties

    def run(weights):
        vectors = [weights.vector(normal(num_experts, seed=seed) / 9) if has_vectors else None for seed in range(2)]

        def operation(graph, x):
            out = Tensor.new(x.rows, 2 * routing.top_k)
            return graph.record(ops.Route(out, *columns(graph, x, num_experts), routing, *vectors))

        return run_fixed(weights, x, operation)

    ids = same_on_both(run)[:, : routing.top_k]
    assert (np.diff(ids, prepend=-1, append=num_experts) > 0).all()


@pytest.mark.parametrize(
    ("num_experts", "top_k", "activation", "has_bias"),
    [(3, 2, "silu", False), (21, 6, ops.ClampedSwiGLU(1.7, 2), True)],
)
def test_experts(num_experts, top_k, activation, has_bias):
    width, size = 32, 32

    def run(weights):
        gate_up, down = (weights.matrix(normal(num_experts * each, 32)) for each in (2 * size, width))
        biases = [weights.vector(normal(each.shape[0])) if has_bias else None for each in (gate_up, down)]

        def operation(graph, x):
            logits, x = columns(graph, x, num_experts, width)
            routes = graph.record(ops.Route(Tensor.new(x.rows, 2 * top_k), logits, Routing(top_k), None, None))
            layer = (num_experts, gate_up, biases[0], down, biases[1], activation)
            return graph.record(ops.Experts(Tensor.new(x.rows, width), x, routes, *layer))

        forward, x = compile_on_inputs(weights, 3 + num_experts + width, operation), mixed(37, 3 + num_experts + width)
        return [run_rows(forward, x[:count], range(count)).read("y", slice(None)) for count in (37, 1)]

    many, one = same_on_both(run)
    assert np.isfinite(one).all()
    assert_same_bits(one, many[:1])


def scan(weights, spec, width, operation):
    """Sequences take a prompt with a snapshot, drafts, a replay of some of them, and a start from the snapshot."""
    cache, x = new_cache(weights.backend, [spec], num_slots=4), normal(24, width) / 2
    x[9], x[10, ::5] = x[9] * np.float32(1e-40), np.resize(UNUSUAL, len(x[10, ::5]))
    forward = compile_on_inputs(weights, width, operation, cache, Capacity(32, 3, 32))

    def step(*spans):
        spans = [
            Span([0] * len(rows), rows, 0, [], 0, state=StateSpan(*state), inputs=x[rows]) for rows, *state in spans
        ]
        return forward(spans).read("y", slice(None))

    return [
        step((range(5), NO_SLOT, 0, 0, [3, 3, 0, 0, 0]), (range(8, 12), NO_SLOT, 1, 0, [1, 1])),
        step((range(5, 9), 0, 0, 0, [0]), (range(12, 15), 1, 1, 1, [1, 1]), (range(2, 5), 3, 2, 0, [2] * 3)),
        step((range(8, 9), 0, 0, 2, [0] * 3), (range(15, 17), 1, 1, 2, [1] * 4)),
        step((range(9), NO_SLOT, 2, 0, [])),
    ]


def assert_the_paths_agree(outputs):
    prompts, drafts, replays, whole = outputs
    assert np.isfinite(whole).all()
    assert_same_bits([prompts[:5], drafts[:4], drafts[7:], replays[:1]], [whole[:5], whole[5:], whole[2:5], whole[8:]])


@pytest.mark.parametrize(("num_channels", "kernel_size"), [(3, 1), (5, 2), (37, 7), (530, 4)])
def test_causal_convolutions(num_channels, kernel_size):
    spec = ConvStateSpec("layer", num_channels, kernel_size)

    def run(weights):
        vectors = weights.vector(normal(kernel_size * num_channels)), weights.vector(normal(num_channels))

        def operation(graph, x):
            out = Tensor.new(x.rows, num_channels)
            return graph.record(ops.CausalConv(out, spec, *columns(graph, x, num_channels), *vectors))

        return scan(weights, spec, num_channels + 3, operation)

    assert_the_paths_agree(same_on_both(run))


@pytest.mark.parametrize("delta_rule", [False, True])
@pytest.mark.parametrize(("shape", "tiled"), [((1, 1, 3, 5), False), ((4, 2, 37, 20), True), ((2, 1, 16, 70), False)])
def test_linear_attention(shape, tiled, delta_rule):
    spec = MatrixStateSpec("layer", *shape)
    widths = (*spec.qkv_sizes, spec.num_heads, spec.num_heads)

    def operation(graph, x):
        out = Tensor.new(x.rows, widths[2])
        return graph.record(ops.LinearAttention(out, spec, *columns(graph, x, *widths), delta_rule, tiled))

    assert_the_paths_agree(same_on_both(lambda weights: scan(weights, spec, sum(widths) + 3, operation)))


@pytest.mark.parametrize(("num_rows", "top_k", "num_experts"), [(0, 2, 4), (1, 8, 256), (70, 2, 3), (45, 22, 50)])
def test_pairs_are_sorted_by_expert_and_cut_into_even_runs(num_rows, top_k, num_experts):
    ids = np.sort(normal(num_rows, num_experts).argsort()[:, :top_k]).ravel()
    order, blocks, first = np.argsort(ids, kind="stable"), [], 0
    for expert, count in zip(*np.unique(ids, return_counts=True), strict=True):
        ends = first + np.arange(-(-count // 8) + 1) * count // -(-count // 8)
        blocks, first = blocks + [(expert, *run) for run in pairwise(ends)], first + count
    expected = [order // top_k, ids[order], np.argsort(order), np.ravel(blocks)]
    expected = [np.int32([*each, -1]) for each in expected] + [np.int64([len(ids), 2 * len(blocks), 3 * len(blocks)])]

    def step(outputs):
        inputs = (np.float32([*ids, 0]), top_k, np.int64([num_rows]), top_k, num_experts)
        arguments = (*inputs, *outputs[:4], 8, outputs[4], 2, 3)
        return Step(sort_pairs, arguments, Count(1), scratch_floats=2 * num_experts, num_iterations=16)

    on_cpu, device = [np.full_like(each, -1) for each in expected], find_gpu("cuda")
    on_gpu = list(map(device.upload, on_cpu))
    program = Program(device, [step(on_gpu)])
    device.record(program.launches(BatchSize(1, 1, 1))).launch()
    assert_same_bits(list(map(device.download, on_gpu)), expected)
    with closing(ThreadPool(1)) as pool:
        pool.run(CpuProgram([step(on_cpu)]))
    assert_same_bits(on_cpu, expected)
