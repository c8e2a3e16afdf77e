"""Each kernel beside a plain NumPy twin in float64."""

import ml_dtypes
import numpy as np
import pytest
from scipy import linalg, special

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Heads, Linear, Norm, Rotary, Span

RANDOM = np.random.default_rng(0)
ONE_HEAD = Heads(1, 1, 2)


@pytest.fixture
def backend():
    backend = CpuBackend(2)
    yield backend
    backend.close()


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def as_array(result):
    return result.logits.as_array().copy()


def prepare(backend, x, operation, heads=ONE_HEAD):
    """Token i stands for row i of `x`."""
    table = backend.load_matrix([x])
    capacity = Capacity(num_rows=len(x), num_sequences=4, num_pages=64, sequence_length=1024)
    return backend.prepare(
        lambda ops: operation(ops, ops.embed_tokens(table)), backend.new_cache(1, heads, 64), capacity
    )


def apply(backend, x, operation, positions=None):
    rows = range(len(x))
    return as_array(prepare(backend, x, operation)([Span(rows, positions or rows, 0, range(64), 0)]))


def fma_chains(x, weight):
    """The documented order. A product of two float32 is exact in float64, so this rounds as a fused one does."""
    total = None
    for first in range(0, x.shape[1], 128):
        block = np.zeros((len(x), len(weight)), np.float32)
        for k in range(first, min(first + 128, x.shape[1])):
            block = (np.outer(x[:, k].astype(np.float64), weight[:, k].astype(np.float64)) + block).astype(np.float32)
        total = block if total is None else total + block
    return total


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 127), (64, 128), (17, 129), (300, 400)])
def test_matmul_follows_its_summation_order_for_every_row_count(backend, dtype, outputs, inputs):
    x, weight, bias = normal(270, inputs), normal(outputs, inputs).astype(dtype), normal(outputs)
    layer = Linear(backend.load_matrix(np.array_split(weight, min(2, outputs))), backend.load_vector(bias))
    assert layer.matrix.data.dtype == dtype
    run, expected = prepare(backend, x, lambda ops, x: ops.linear(x, layer)), fma_chains(x, weight) + bias
    for count in [*range(1, 15), 25, 270]:
        actual = as_array(run([Span(range(count), range(count), 0, range(64), 0)]))
        assert np.array_equal(actual, expected[:count])


def test_every_float16_value_widens_exactly(backend):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    assert np.array_equal(apply(backend, values, lambda ops, x: x), values.astype(np.float32), equal_nan=True)


@pytest.mark.parametrize(
    ("activation", "twin"),
    [
        ("silu", lambda x: x * special.expit(x)),
        ("gelu", lambda x: x * special.ndtr(x)),
        ("gelu_tanh", lambda x: x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ("relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_are_accurate_to_rounding(backend, activation, twin):
    x = np.array([np.linspace(-9, 9, 999), np.linspace(-200, 200, 999), np.geomspace(1e-20, 1e20, 999)], np.float32)
    x[0, 0] = np.nan
    actual = apply(backend, x, lambda ops, x: ops.activate(x, activation))
    np.testing.assert_allclose(actual, twin(x.astype(np.float64)), rtol=5e-7, atol=1e-7)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "group"), [(5, 5), (130, 130), (72, 24)])
def test_norms(backend, centered, width, group):
    x, weight, bias = normal(3, width) + 2, normal(group), normal(group)
    norm = Norm(backend.load_vector(weight), backend.load_vector(bias) if centered else None, 0.01, centered)
    groups = x.astype(np.float64).reshape(3, -1, group)
    groups -= groups.mean(-1, keepdims=True) * centered
    expected = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.01) * weight + bias * centered
    np.testing.assert_allclose(
        apply(backend, x, lambda ops, x: ops.normalize(x, norm)), expected.reshape(3, -1), atol=2e-6
    )


@pytest.mark.parametrize("num_pairs", [3, 20])
def test_rotation_is_accurate_at_any_position(backend, num_pairs):
    x, positions = normal(5, 3 * 40), [0, 1, 77, 131071, 2**24 - 1]
    frequencies = np.geomspace(1, 1e-4, num_pairs).astype(np.float32)
    turns = np.exp(1j * np.outer(np.float32(positions), frequencies).astype(np.float64))[:, None]
    heads = x.astype(np.float64).reshape(5, 3, 40)
    turned = (heads[..., :num_pairs] + 1j * heads[..., num_pairs : 2 * num_pairs]) * turns
    expected = np.concatenate([turned.real, turned.imag, heads[..., 2 * num_pairs :]], -1).reshape(5, -1)
    actual = apply(backend, x, lambda ops, x: ops.rotate(x, 40, Rotary(tuple(frequencies))), positions)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def attention_twin(x, heads, window):
    split = np.split(x.astype(np.float64).reshape(len(x), -1, heads.width), [heads.num_queries, -heads.num_kv], 1)
    queries, keys, values = (np.repeat(part, heads.num_queries // part.shape[1], 1) for part in split)
    back = np.subtract.outer(range(len(x)), range(len(x)))
    scores = np.where(
        (back >= 0) & (back < (window or len(x))), np.einsum("qhd,khd->hqk", queries, keys) * 0.3, -np.inf
    )
    return np.einsum("hqk,khd->qhd", special.softmax(scores, -1), values).reshape(len(x), -1)


@pytest.mark.parametrize("window", [None, 1, 5, 37])
@pytest.mark.parametrize("heads", [Heads(2, 2, 64), Heads(6, 2, 10), Heads(14, 1, 40)], ids=str)
def test_attention_is_right_however_it_is_chunked_and_whatever_the_pages_held(backend, heads, window):
    widths = [count * heads.width for count in (heads.num_queries, heads.num_kv, heads.num_kv)]
    x = np.concatenate([normal(100, sum(widths)), np.full((112, sum(widths)), np.nan, np.float32)])
    run = prepare(backend, x, lambda ops, x: ops.attend(*ops.split(x, widths), 0, 0.3, window), heads)
    pages, results = [9, 2, 63, 0, 30, 31, 5], []
    for chunk in (100, 1, 7, 33):
        run([Span(range(100, 212), range(112), 0, pages, 0)])  # leaves NaN in every slot
        chunks = [range(first, min(first + chunk, 100)) for first in range(0, 100, chunk)]
        results.append(np.concatenate([as_array(run([Span(rows, rows, rows[0], pages, 0)])) for rows in chunks]))
        assert np.array_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0], attention_twin(x[:100], heads, window), atol=5e-6)


@pytest.mark.parametrize(
    "span",
    [
        Span([3], [0], 0, [0], 0),
        Span([-1], [0], 0, [0], 0),
        Span([0], [-1], 0, [0], 0),
        Span([0], [0], 0, [64], 0),
        Span([0], [0], 16, [0], 0),
        Span([0], [0], 1024, [0] * 65, 0),
        Span([0], [0], 0, [0], 2),
        Span([0] * 4, [0] * 4, 0, [0], 0),
    ],
)
def test_an_out_of_range_batch_never_reaches_a_kernel(backend, span):
    with pytest.raises(IndexError):
        prepare(backend, normal(3, 4), lambda ops, x: x)([span])


def grouped(x):
    return np.pad(x.astype(np.float64), ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)


MIXER = np.array([1, 1, 1, -1])[np.arange(32) % 4] * np.array([1, 1, 1, -1])[np.arange(32) // 4 % 4]
MIXER = MIXER[:, None] * linalg.hadamard(32)


def rounded_inputs(x):
    """What the activations become, and the rows in which none is so near a tie that float32 may round it otherwise."""
    mixed = grouped(x) @ MIXER
    strands = np.sqrt((mixed.reshape(len(x), -1, 2, 4, 2, 2) ** 2).sum((3, 5))).max((2, 3))
    largest = np.maximum(np.abs(mixed).max(-1), np.abs(mixed[..., ::2] + mixed[..., 1::2]).max(-1))
    scales = np.maximum(largest / 127, strands / 160)[..., None]
    is_clear = (np.abs(mixed / scales % 1 - 0.5) > 1e-4).all((1, 2))
    return ((mixed / scales).round() * scales @ MIXER.T / 32).reshape(len(x), -1), is_clear


def assert_product_of_rounded_operands(backend, x, weight, bits):
    matrix, (rounded, is_clear) = backend.load_matrix([weight], bits=bits), rounded_inputs(x)
    whole_groups = backend.load_matrix([np.float32(grouped(weight).reshape(len(weight), -1))], bits=bits)
    expected = rounded @ backend.read_weight(whole_groups).T
    run = prepare(backend, x, lambda ops, x: ops.linear(x, Linear(matrix)))
    results = [as_array(run([Span(range(n), range(n), 0, range(64), 0)])) for n in (len(x), 1, 2, 3, 7, 97)]
    errors = (results[0] - expected) / np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    assert is_clear.mean() > 0.3
    assert np.abs(errors[is_clear]).max() < 1e-6
    assert all(np.array_equal(result, results[0][: len(result)]) for result in results)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (33, 127), (300, 400)])
def test_a_quantised_product_is_that_of_the_rounded_operands_for_every_row_count(backend, bits, outputs, inputs):
    x = normal(300, inputs) * np.float32(np.geomspace(1e-3, 1e3, 300))[:, None]
    assert_product_of_rounded_operands(backend, x, normal(outputs, inputs), bits)


@pytest.mark.parametrize("bits", [8, 4])
def test_no_sum_of_a_quantised_product_overflows_when_the_operands_line_up(backend, bits):
    """After the transform, these are flat or nearly so, and each is multiplied with itself."""
    mixed = RANDOM.choice([-1, 1], (200, 32)) * RANDOM.uniform(0.9, 1, (200, 32))
    mixed[:50], mixed[50:100, ::2] = np.abs(mixed[:50]) * RANDOM.choice([-1, 1], (50, 1)), 0
    x = np.float32(mixed @ MIXER.T)
    assert_product_of_rounded_operands(backend, x, x, bits)


@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 7)])
def test_weights_are_rounded_better_than_by_dividing_by_the_largest(backend, bits, levels):
    weight = np.float32(RANDOM.laplace(size=(200, 256)))
    weight[0, :32] = 0
    plain = np.maximum(np.abs(grouped(weight)).max(-1, keepdims=True), 1e-30) / levels
    plain_error = (((grouped(weight) / plain).round() * plain - grouped(weight)) ** 2).mean()
    assert ((backend.read_weight(backend.load_matrix([weight], bits=bits)) - weight) ** 2).mean() < 0.9 * plain_error


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_does_not_hide_a_value_that_is_not_finite(backend, bad):
    x, weight = normal(3, 40), normal(4, 40)
    x[1, 35], weight[2, 3] = bad, bad
    layer = Linear(backend.load_matrix([weight], bits=8))
    is_finite = np.isfinite(apply(backend, x, lambda ops, x: ops.linear(x, layer)))
    assert np.array_equal(is_finite, np.outer([1, 0, 1], [1, 1, 0, 1]))


def test_a_float16_cache_rounds_to_nearest_even_and_saturates():
    """With a window of one, a token's output is its own value as the cache holds it."""
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([-exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [7e4, -1e30, np.nan]])
    values = np.float32(values).reshape(-1, 256)
    x, backend = np.concatenate([np.zeros((len(values), 512), np.float32), values], 1), CpuBackend(1, "float16")
    run = prepare(backend, x, lambda ops, x: ops.attend(*ops.split(x, [256] * 3), 0, 1, 1), Heads(1, 1, 256))
    actual = as_array(run([Span(range(len(x)), range(len(x)), 0, range(64), 0)]))
    assert np.array_equal(actual, values.clip(-65504, 65504).astype(np.float16), equal_nan=True)
