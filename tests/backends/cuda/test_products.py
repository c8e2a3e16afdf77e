"""Each schedule of each type of weights gives the CPU's bits, for any number of rows."""

import numpy as np
import pytest

from sametoken.backends import ops
from sametoken.backends.cuda.products import GpuProduct
from sametoken.backends.devices import create_backend
from sametoken.backends.graph import Tracer
from sametoken.backends.steps import BatchSize, Count, Strided
from sametoken.utils.floats import BFLOAT16, FLOAT16, FLOAT32
from sametoken.utils.weight_types import BLOCK_TYPES, CODEBOOK_TYPES, GGUF_TYPES, MXFP4, SCALED_TYPES
from tests.backends.cpu.test_scaled_blocks import random_matrix
from tests.support.codebook_blocks import random_codebook_blocks
from tests.support.gguf_blocks import random_blocks
from tests.support.graphs import Weights

FLOATS = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}
BITS = {"int8": 8, "int4": 4}
QUICK = ("bfloat16", "Q4_K", "Q6_K")  # with one run and minima, and with two runs
KINDS = [*FLOATS, *BITS, "widened MXFP4", *GGUF_TYPES, *CODEBOOK_TYPES, *SCALED_TYPES]


def kinds(*names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow_cuda) for name in names]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_part(kind, num_outputs, num_inputs):
    if kind in FLOATS or kind in BITS:
        return normal(num_outputs, num_inputs).astype(FLOATS.get(kind, FLOAT32))
    if kind in SCALED_TYPES:
        return random_matrix(kind, num_outputs, num_inputs)[0]
    if kind == "widened MXFP4":
        blocks = np.random.default_rng(0).integers(0, 256, (num_outputs, num_inputs // 32, MXFP4.num_bytes), np.uint8)
        blocks[..., 0] = 120 + blocks[..., 0] % 8
        return blocks.view(MXFP4.dtype)[..., 0]
    blocks = (random_codebook_blocks if kind in CODEBOOK_TYPES else random_blocks)(kind, (num_outputs, num_inputs))
    return blocks.view(BLOCK_TYPES[kind].dtype)[..., 0]


def depth_of(kind):
    """More than a block of lane groups takes at once, and no whole number of their chunks if the type allows."""
    return 2048 + (171 if kind in (*FLOATS, *BITS) else max(BLOCK_TYPES.get(kind, MXFP4).num_weights, 32))


@pytest.fixture
def compare(gpu, monkeypatch):
    """Runs `operation(weights, tracer, x)` on the CPU, and on the GPU in each schedule."""
    backends = [create_backend(device, threads=1) for device in ("cpu", gpu)]

    def run(backend, operation, x):
        weights, tracer = Weights(backend), Tracer()
        y = operation(weights, tracer, tracer.input(*x.shape))
        return backend.compile_fixed(tracer.finish(y=y), weights)(x)["y"]

    def compare(operation, x, schedules=range(4)):
        expected = run(backends[0], operation, x)
        for number in schedules:
            monkeypatch.setattr(GpuProduct, "_choose", lambda _, products, *__, n=number: products[n % len(products)])
            actual = run(backends[1], operation, x)
            assert np.array_equal(np.isfinite(actual), np.isfinite(expected))
            assert (
                np.where(np.isfinite(expected), actual, 0).tobytes()
                == np.nan_to_num(expected, posinf=0, neginf=0).tobytes()
            )
        return expected

    yield compare
    for backend in backends:
        backend.close()


@pytest.mark.parametrize("kind", kinds(*KINDS))
def test_a_product_has_the_cpus_bits(compare, kind):
    part = random_part(kind, 160 if kind == "widened MXFP4" else 141, depth := depth_of(kind))

    def multiply(weights, graph, x):
        return graph.linear(x, weights.matrix(part, bits=BITS.get(kind, 32)))

    x = normal(67, depth)
    x[1], x[2, ::2], x[3], x[4, 77] = 0, 0, np.sign(x[3]), np.nan
    assert np.isfinite(compare(multiply, x, [-1])[5:]).all()
    assert compare(multiply, x[:18], [-2]).any()
    assert compare(multiply, x[:5], [0, 1]).any()


@pytest.mark.parametrize("kind", kinds(*KINDS))
def test_an_embedding_has_the_cpus_bits(compare, kind):
    part = random_part(kind, 64, 255 if kind in (*FLOATS, *BITS) else 512)
    embed = lambda weights, graph, _: graph.embed(weights.matrix(part, bits=BITS.get(kind, 32)), "all")  # noqa: E731
    assert compare(embed, normal(1, 1), [0]).any()


@pytest.mark.parametrize("depth", [1, 2, 31, 34, 129])
def test_links_past_the_last_input_keep_a_negative_zero(compare, depth):
    """Products that underflow leave one, and a further link of plus zero would lose it."""
    part = np.full((16, depth), -(2.0**-100), BFLOAT16)
    y = compare(
        lambda weights, graph, x: graph.linear(x, weights.matrix(part)), np.full((3, depth), 2.0**-100, FLOAT32)
    )
    assert np.signbit(y).all() == (depth % 2 == 0)  # an odd depth has such a link on the CPU too


@pytest.mark.parametrize("kind", kinds("bfloat16", "int4", "Q4_K"))
@pytest.mark.parametrize("centered", [False, True])
def test_a_fused_product_has_the_cpus_bits(compare, kind, centered):
    width = 256 if kind in BLOCK_TYPES else 250

    def layer(weights, graph, x):
        def linear(x, num_outputs):
            matrix = weights.matrix(random_part(kind, num_outputs, x.width), bits=BITS.get(kind))
            return graph.linear(x, matrix, weights.vector(normal(num_outputs)) if centered else None)

        x = graph.split(x, (3, width))[1]  # so that its rows are not aligned
        gain, bias = weights.vector(normal(width)), weights.vector(normal(width, seed=1)) if centered else None
        gate, up = graph.split(linear(graph.norm(x, gain, bias, 1e-5, centered=centered), 512), (256, 256))
        hidden = graph.activate(gate, "gelu" if centered else "silu", up)
        return graph.add(graph.activate(linear(x, width), "relu2"), graph.add(x, linear(hidden, width)))

    assert np.isfinite(compare(layer, normal(9, 3 + width))).all()


def test_a_stack_of_several_types_has_the_cpus_bits(compare):
    parts = [random_part(kind, height, 256) for kind, height in (("Q4_K", 37), ("bfloat16", 5), ("Q6_K", 50))]

    def multiply(weights, graph, x):
        product = graph.linear(x, weights.matrix(*parts), weights.vector(normal(92)))
        return graph.add(graph.split(x, (92, 164))[0], product)

    assert np.isfinite(compare(multiply, normal(5, 256))).all()


@pytest.mark.parametrize("kind", kinds("bfloat16", "int8", "Q6_K"))
@pytest.mark.parametrize(("num_inputs", "num_appended"), [(256, 0), (37, 19)])
def test_a_product_for_each_head_has_the_cpus_bits(compare, kind, num_inputs, num_appended):
    num_heads, num_outputs, num_inputs = 3, 41, 256 if kind in BLOCK_TYPES else num_inputs

    def by_head(weights, graph, x):
        stack = weights.matrix(random_part(kind, num_heads * 64, num_inputs), bits=BITS.get(kind))
        x, appended = graph.split(x, (num_heads * num_inputs, num_heads * num_appended))
        out = ops.Tensor.new(x.rows, num_heads * num_outputs + appended.width)
        return graph.record(ops.HeadLinear(out, x, stack, num_heads, appended if num_appended else None))

    assert np.isfinite(compare(by_head, normal(6, num_heads * (num_inputs + num_appended)))).all()


@pytest.mark.parametrize(
    ("gates", "ups"),
    [
        (["bfloat16"] * 3, "bfloat16"),
        (["Q4_K"] * 3, "Q6_K"),
        pytest.param(["bfloat16", "float32", "float16"], "fp8_128", marks=pytest.mark.slow_cuda),
        pytest.param(["indexed_int4_32"] * 3, "indexed_int4_32", marks=pytest.mark.slow_cuda),
        pytest.param(["IQ2_XS"] * 3, "IQ2_XS", marks=pytest.mark.slow_cuda),
    ],
)
def test_experts_have_the_cpus_bits(compare, gates, ups):
    """Some expert gets more rows than one block holds."""
    size, count = 256, len(gates)

    def own(kind, expert):
        return np.roll(random_part(kind, size, size), 7 * expert, 0)

    def experts(weights, graph, x):
        gate_up = weights.matrix(
            *(own(kind, 2 * at + half) for at, gate in enumerate(gates) for half, kind in enumerate((gate, ups)))
        )
        down = weights.matrix(*(own(ups, 9 + at) for at in range(count)))
        logits, routes = graph.split(x, (count, size - count))[0], ops.Tensor.new(x.rows, 4)
        graph.record(ops.Route(routes, logits, ops.Routing(2), None, None))
        out = ops.Tensor.new(x.rows, size)
        return graph.record(ops.Experts(out, x, routes, count, gate_up, None, down, None, "silu", True))

    assert np.isfinite(compare(experts, normal(100, size), [-1])).all()
    assert np.isfinite(compare(experts, normal(3, size), range(3))).all()


@pytest.mark.parametrize(
    ("kind", "num_rows", "width", "expected"),
    [
        ("bfloat16", 1, 2048, "1x16"),
        ("bfloat16", 32, 16384, "8x32"),
        ("bfloat16", 64, 2048, "8x32"),
        ("bfloat16", 512, 2048, "64x64"),
        ("Q4_K", 4, 2048, "4x16"),
        ("Q4_K", 8, 2048, "16x32"),
        ("Q4_K", 64, 16384, "64x128"),
    ],
)
def test_large_tiles_are_chosen_only_if_they_fill_the_gpu(gpu, kind, num_rows, width, expected):
    backend = create_backend(gpu, threads=1)
    (matrix,) = backend.load_matrix([random_part(kind, 32, 256)]).matrices
    y = Strided(backend._target.allocate(1, FLOAT32), 0, width, Count(num_rows), num_rows)
    steps = GpuProduct(matrix, width, num_rows, num_multiprocessors=128).multiply_steps(y.data, y)
    assert [step.kernel.name().rpartition("_")[2] for step in steps if step.suits(BatchSize(0, 0, 0))] == [expected]
