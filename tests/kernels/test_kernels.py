"""Each kernel beside a plain NumPy twin in float64."""

import ml_dtypes
import numpy as np
import pytest
from scipy import linalg, special

from sametoken.backends.cache_spec import AttentionSpec, Heads
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Span
from sametoken.backends.ops import Rope
from sametoken.errors import ModelError
from tests.support.graphs import Weights, compile_on_rows, new_cache, self_attention

RANDOM = np.random.default_rng(0)
ONE_HEAD = AttentionSpec("layer", Heads(1, 1, 2))


@pytest.fixture
def weights():
    backend = CpuBackend(2)
    yield Weights(backend)
    backend.close()


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def as_array(result):
    return result._outputs["logits"].as_array().copy()


def prepare(weights, x, operation, spec=ONE_HEAD):
    """Token i stands for row i of `x`."""
    capacity = Capacity(num_rows=len(x), num_sequences=4, sequence_length=1024)
    return compile_on_rows(weights, weights.matrix(x), operation, new_cache(weights.backend, [spec]), capacity)


def apply(weights, x, operation, positions=None):
    rows = range(len(x))
    return as_array(prepare(weights, x, operation)([Span(rows, positions or rows, 0, [range(64)], 0)]))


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
def test_matmul_follows_its_summation_order_for_every_row_count(weights, dtype, outputs, inputs):
    x, weight, bias = normal(270, inputs), normal(outputs, inputs).astype(dtype), normal(outputs)
    layer = weights.matrix(*np.array_split(weight, min(2, outputs))), weights.vector(bias)
    assert weights[layer[0]].matrices[0].data.dtype == dtype
    run, expected = prepare(weights, x, lambda graph, x: graph.linear(x, *layer)), fma_chains(x, weight) + bias
    for count in [*range(1, 15), 25, 270]:
        actual = as_array(run([Span(range(count), range(count), 0, [range(64)], 0)]))
        assert np.array_equal(actual, expected[:count])


def test_every_float16_value_widens_exactly(weights):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    assert np.array_equal(apply(weights, values, lambda graph, x: x), values.astype(np.float32), equal_nan=True)


@pytest.mark.parametrize(
    ("activation", "twin"),
    [
        ("silu", lambda x: x * special.expit(x)),
        ("gelu", lambda x: x * special.ndtr(x)),
        ("gelu_tanh", lambda x: x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        ("relu", lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_are_accurate_to_rounding(weights, activation, twin):
    x = np.array([np.linspace(-9, 9, 999), np.linspace(-200, 200, 999), np.geomspace(1e-20, 1e20, 999)], np.float32)
    x[0, 0] = np.nan
    actual = apply(weights, x, lambda graph, x: graph.activate(x, activation))
    np.testing.assert_allclose(actual, twin(x.astype(np.float64)), rtol=5e-7, atol=1e-7)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "group"), [(5, 5), (130, 130), (72, 24)])
def test_norms(weights, centered, width, group):
    x, weight, bias = normal(3, width) + 2, normal(group), normal(group)
    norm = weights.vector(weight), weights.vector(bias) if centered else None, 0.01
    groups = x.astype(np.float64).reshape(3, -1, group)
    groups -= groups.mean(-1, keepdims=True) * centered
    expected = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.01) * weight + bias * centered
    np.testing.assert_allclose(
        apply(weights, x, lambda graph, x: graph.norm(x, *norm, centered=centered)), expected.reshape(3, -1), atol=2e-6
    )


@pytest.mark.parametrize("num_pairs", [3, 20])
def test_rotation_is_accurate_at_any_position(weights, num_pairs):
    x, positions = normal(5, 3 * 40), [0, 1, 77, 131071, 2**24 - 1]
    frequencies = np.geomspace(1, 1e-4, num_pairs).astype(np.float32)
    turns = np.exp(1j * np.outer(np.float32(positions), frequencies).astype(np.float64))[:, None]
    heads = x.astype(np.float64).reshape(5, 3, 40)
    turned = (heads[..., :num_pairs] + 1j * heads[..., num_pairs : 2 * num_pairs]) * turns
    expected = np.concatenate([turned.real, turned.imag, heads[..., 2 * num_pairs :]], -1).reshape(5, -1)
    actual = apply(weights, x, lambda graph, x: graph.rope(x, 40, Rope(tuple(frequencies))), positions)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def attention_twin(x, heads, window):
    split = np.split(
        x.astype(np.float64).reshape(len(x), -1, heads.head_dim), [heads.num_heads, -heads.num_kv_heads], 1
    )
    queries, keys, values = (np.repeat(part, heads.num_heads // part.shape[1], 1) for part in split)
    back = np.subtract.outer(range(len(x)), range(len(x)))
    scores = np.where(
        (back >= 0) & (back < (window or len(x))), np.einsum("qhd,khd->hqk", queries, keys) * 0.3, -np.inf
    )
    return np.einsum("hqk,khd->qhd", special.softmax(scores, -1), values).reshape(len(x), -1)


@pytest.mark.parametrize("window", [None, 1, 5, 37])
@pytest.mark.parametrize("heads", [Heads(2, 2, 64), Heads(6, 2, 10), Heads(14, 1, 40)], ids=str)
def test_attention_is_right_however_it_is_chunked_and_whatever_the_pages_held(weights, heads, window):
    widths = [count * heads.head_dim for count in (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads)]
    x = np.concatenate([normal(100, sum(widths)), np.full((112, sum(widths)), np.nan, np.float32)])
    run = prepare(weights, x, *self_attention(heads, 0.3, window))
    pages, results = [9, 2, 63, 0, 30, 31, 5], []
    for chunk in (100, 1, 7, 33):
        run([Span(range(100, 212), range(112), 0, [pages], 0)])  # leaves NaN in every slot
        chunks = [range(first, min(first + chunk, 100)) for first in range(0, 100, chunk)]
        results.append(np.concatenate([as_array(run([Span(rows, rows, rows[0], [pages], 0)])) for rows in chunks]))
        assert np.array_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0], attention_twin(x[:100], heads, window), atol=5e-6)


@pytest.mark.parametrize(
    "span",
    [
        Span([3], [0], 0, [[0]], 0),
        Span([-1], [0], 0, [[0]], 0),
        Span([0], [-1], 0, [[0]], 0),
        Span([0], [0], 0, [[64]], 0),
        Span([0], [0], 16, [[0]], 0),
        Span([0], [0], 1024, [[0] * 65], 0),
        Span([0], [0], 0, [[0]], 2),
        Span([0] * 4, [0] * 4, 0, [[0]], 0),
    ],
)
def test_an_out_of_range_batch_never_reaches_a_kernel(weights, span):
    with pytest.raises(IndexError):
        prepare(weights, normal(3, 4), lambda graph, x: x)([span])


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


def assert_product_of_rounded_operands(weights, x, weight, bits):
    matrix, (rounded, is_clear) = weights.matrix(weight, bits=bits), rounded_inputs(x)
    backend = weights.backend
    whole_groups = backend.load_matrix([np.float32(grouped(weight).reshape(len(weight), -1))], bits=bits)
    expected = rounded @ backend.read_weight(whole_groups).T
    run = prepare(weights, x, lambda graph, x: graph.linear(x, matrix))
    results = [as_array(run([Span(range(n), range(n), 0, [range(64)], 0)])) for n in (len(x), 1, 2, 3, 7, 97)]
    errors = (results[0] - expected) / np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(weight, axis=1))
    assert is_clear.mean() > 0.3
    assert np.abs(errors[is_clear]).max() < 1e-6
    assert all(np.array_equal(result, results[0][: len(result)]) for result in results)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 3), (33, 127), (300, 400)])
def test_a_quantised_product_is_that_of_the_rounded_operands_for_every_row_count(weights, bits, outputs, inputs):
    x = normal(300, inputs) * np.float32(np.geomspace(1e-3, 1e3, 300))[:, None]
    assert_product_of_rounded_operands(weights, x, normal(outputs, inputs), bits)


@pytest.mark.parametrize("bits", [8, 4])
def test_no_sum_of_a_quantised_product_overflows_when_the_operands_line_up(weights, bits):
    """After the transform, these are flat or nearly so, and each is multiplied with itself."""
    mixed = RANDOM.choice([-1, 1], (200, 32)) * RANDOM.uniform(0.9, 1, (200, 32))
    mixed[:50], mixed[50:100, ::2] = np.abs(mixed[:50]) * RANDOM.choice([-1, 1], (50, 1)), 0
    x = np.float32(mixed @ MIXER.T)
    assert_product_of_rounded_operands(weights, x, x, bits)


@pytest.mark.parametrize(("bits", "levels"), [(8, 127), (4, 7)])
def test_weights_are_rounded_better_than_by_dividing_by_the_largest(weights, bits, levels):
    weight = np.float32(RANDOM.laplace(size=(200, 256)))
    weight[0, :32], backend = 0, weights.backend
    plain = np.maximum(np.abs(grouped(weight)).max(-1, keepdims=True), 1e-30) / levels
    plain_error = (((grouped(weight) / plain).round() * plain - grouped(weight)) ** 2).mean()
    assert ((backend.read_weight(backend.load_matrix([weight], bits=bits)) - weight) ** 2).mean() < 0.9 * plain_error


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_does_not_hide_a_value_that_is_not_finite(weights, bad):
    x, weight = normal(3, 40), normal(4, 40)
    x[1, 35], weight[2, 3] = bad, bad
    layer = weights.matrix(weight, bits=8)
    is_finite = np.isfinite(apply(weights, x, lambda graph, x: graph.linear(x, layer)))
    assert np.array_equal(is_finite, np.outer([1, 0, 1], [1, 1, 0, 1]))


def test_quantising_in_slices_changes_no_bit(weights, monkeypatch):
    backend, parts = weights.backend, [normal(70, 50), normal(3, 50).astype(np.float16), normal(100, 50)]
    whole = backend.load_matrix(parts, bits=4).matrices[0].data.tobytes()
    monkeypatch.setattr("sametoken.backends.matrices.quantized._SLICE_VALUES", 1)
    assert backend.load_matrix(parts, bits=4).matrices[0].data.tobytes() == whole


@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize("heads", [Heads(2, 2, 64), Heads(6, 2, 10), Heads(14, 1, 48), Heads(2, 1, 96)], ids=str)
def test_an_int8_cache_attends_to_rotated_keys_and_values_rounded_by_token_and_head(heads, window):
    def rounded(x, largest):
        scales = np.abs(x).max(-1, keepdims=True) / largest + 1e-300
        return np.rint(x / scales), scales

    x = np.concatenate([normal(100, sum(heads.qkv_sizes)), np.full((112, sum(heads.qkv_sizes)), np.inf, np.float32)])
    parts = np.split(x[:100].astype(float), np.cumsum(heads.qkv_sizes[:2]), axis=1)
    queries, keys, values = (part.reshape(100, -1, heads.head_dim) for part in parts)
    rotation, size, k = np.eye(heads.head_dim), heads.head_dim & -heads.head_dim, np.arange(heads.head_dim)
    if size >= 16:
        signs = (-1.0) ** ((k & 3 == 3) + 1 * (k & 12 == 12))
        rotation = signs[:, None] * np.kron(np.eye(heads.head_dim // size), linalg.hadamard(size)) / size**0.5
    keys, values = (np.repeat(each, heads.queries_per_kv, 1) for each in (keys, values))
    queries, keys = np.multiply(*rounded(queries @ rotation, 16383)), np.multiply(*rounded(keys @ rotation, 127))
    (codes, scales), back = rounded(values, 127), np.subtract.outer(range(100), range(100))
    scores = np.where((back >= 0) & (back < (window or 100)), np.einsum("qhd,khd->hqk", queries, keys) * 0.3, -np.inf)
    blocks = np.split(special.softmax(scores, -1) * scales.transpose(1, 2, 0), [64], -1)
    weights = np.concatenate([np.multiply(*rounded(block, 32767)) for block in blocks], -1)
    expected = np.einsum("hqk,khd->qhd", weights, codes).reshape(100, -1)
    run, pages, results = prepare(Weights(CpuBackend(1, "int8")), x, *self_attention(heads, 0.3, window)), range(7), []
    for chunk in (100, 1, 7):
        assert np.isnan(as_array(run([Span(range(100, 212), range(112), 0, [pages], 0)]))).all()
        chunks = [range(first, min(first + chunk, 100)) for first in range(0, 100, chunk)]
        results.append(np.concatenate([as_array(run([Span(rows, rows, rows[0], [pages], 0)])) for rows in chunks]))
        assert np.array_equal(results[-1], results[0])
    assert np.median(np.abs(results[0] - expected)) < 1e-6  # a value near a tie may round the other way
    np.testing.assert_allclose(results[0], expected, atol=0.03)
    assert np.median(np.abs(results[0] - attention_twin(x[:100], heads, window))) < 0.01


def test_an_int8_cache_refuses_an_odd_head_dim():
    with pytest.raises(ModelError, match="even head_dim of at most 1024, not 11"):
        new_cache(CpuBackend(1, "int8"), [AttentionSpec("layer", Heads(1, 1, 11))])


def test_a_float16_cache_rounds_to_nearest_even_and_saturates():
    """With a window of one, a token's output is its own value as the cache holds it."""
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([-exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [7e4, -1e30, np.nan]])
    values = np.float32(values).reshape(-1, 256)
    x, weights = (
        np.concatenate([np.zeros((len(values), 512), np.float32), values], 1),
        Weights(CpuBackend(1, "float16")),
    )
    run = prepare(weights, x, *self_attention(Heads(1, 1, 256), 1, 1))
    actual = as_array(run([Span(range(len(x)), range(len(x)), 0, [range(64)], 0)]))
    assert np.array_equal(actual, values.clip(-65504, 65504).astype(np.float16), equal_nan=True)
