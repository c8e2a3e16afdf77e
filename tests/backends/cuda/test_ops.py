"""Each kernel beside the CPU backend's."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest

from sametoken.backends.cache_spec import AttentionSpec, CrossAttentionSpec, Heads
from sametoken.backends.devices import create_backend
from sametoken.backends.graph import Tracer
from sametoken.backends.interface import Capacity, Span
from sametoken.backends.ops import Rope
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings
from tests.support.graphs import Weights, compile_on_rows, new_cache, self_attention

pytestmark = pytest.mark.gpu
ONE_HEAD = AttentionSpec("layer", Heads(1, 1, 2))
KV_TYPES = pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 2e-5), ("float16", 5e-3)])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def both(gpu):
    """What a function returns for `Weights` on the GPU's backend, and on the CPU's."""

    def both(function, kv_dtype="float32"):
        backends = (contextlib.closing(create_backend(each, kv_dtype)) for each in (gpu, "cpu"))
        with contextlib.ExitStack() as stack:
            return [function(Weights(stack.enter_context(backend))) for backend in backends]

    return both


def prepare(weights, x, operation, spec=ONE_HEAD, cache=None):
    """Token i stands for row i of `x`. Returns a function from spans to the rows that they asked for."""
    cache, table = cache or new_cache(weights.backend, [spec]), weights.matrix(x, bits=32)
    run = compile_on_rows(weights, table, operation, cache, Capacity(len(x), 4, 512), logit_rows_only=True)

    def rows(*spans):
        result = run(spans)
        return np.array([result.read("logits", row) for row in range(sum(span.num_logits for span in spans))])

    return rows


def span(start, stop, pages=range(32), **changes):
    return Span(range(start, stop), range(start, stop), start, [pages], stop - start)._replace(**changes)


def apply(weights, x, operation, **changes):
    return prepare(weights, x, operation)(span(0, len(x), **changes))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (70, 33, 127), (3, 64, 300), (2, 8200, 20)])
def test_matmul_rounds_its_inputs_to_the_weights_type_and_nothing_else(both, dtype, rows, outputs, inputs):
    x, weight = normal(rows, inputs), normal(outputs, inputs).astype(dtype)

    def product(weights):
        matrix = weights.matrix(*np.array_split(weight, min(2, outputs)), bits=32 if dtype == np.float32 else None)
        layer = matrix, weights.vector(normal(outputs))
        rounded = x.astype(dtype).astype(np.float32) if weights.backend.name == "cpu" else x
        # The first reads a 16-bit buffer, and the second a float32 one that a sum reads too.
        narrow = apply(weights, rounded, lambda graph, x: graph.linear(x, *layer))
        wide = apply(weights, rounded, lambda graph, x: [graph.linear(x, *layer), graph.add(x, x)][0])
        assert np.array_equal(narrow, wide)
        return narrow

    np.testing.assert_allclose(*both(product), atol=2e-4)


@pytest.mark.parametrize(
    ("values", "stored"), [([1.5, 2**100], "bfloat16"), ([1.001, 3], "float16"), ([1.001, 70001], "bfloat16")]
)
def test_a_float32_matrix_takes_the_16_bit_type_that_suits_it(gpu, values, stored):
    backend, matrix = create_backend(gpu), np.float32([values])
    old = backend.load_matrix([np.float16([[0, 0]])])
    for weight in (backend.load_matrix([matrix]), backend.load_matrix([matrix], old)):
        assert backend.read_weight(weight).dtype.name == stored
        assert np.array_equal(backend.read_weight(weight), matrix.astype(stored))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "square", "log10"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_activations(both, activation, is_gated):
    x = np.concatenate([3 * normal(9, 262), 200 * normal(1, 262)])

    def operation(graph, x):
        first, second = graph.split(x, [131, 131])
        return graph.activate(first, activation, second if is_gated else None)

    np.testing.assert_allclose(*both(lambda weights: apply(weights, x, operation)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "num_groups"), [(1, 1), (20, 3), (1030, 1)])
def test_norms(both, centered, width, num_groups):
    def normalized(weights):
        bias = weights.vector(normal(width)[::-1]) if centered else None
        norm = weights.vector(normal(width)), bias, 1e-3
        return apply(
            weights, 2 + normal(3, width * num_groups), lambda graph, x: graph.norm(x, *norm, centered=centered)
        )

    np.testing.assert_allclose(*both(normalized), atol=2e-5)


@pytest.mark.parametrize(("head_dim", "num_pairs"), [(12, 6), (40, 3), (256, 128)])
def test_rotation_and_learned_positions(both, head_dim, num_pairs):
    x, rotary = normal(9, 3 * head_dim), Rope(tuple(0.9**pair for pair in range(num_pairs)), 1.25)

    def turned(weights):
        table = weights.matrix(normal(20, x.shape[1]).astype(np.float16))
        added = apply(
            weights,
            x,
            lambda graph, x: graph.add(graph.scale(x, 3), graph.embed(table, "positions")),
            positions=[19] * 9,
        )
        far = [0, 1, 5, 5, 2, 999, 65_537, 1_000_003, 2**24 - 1]
        return added, apply(weights, x, lambda graph, x: graph.rope(x, head_dim, rotary), positions=far)

    np.testing.assert_allclose(*both(turned), atol=2e-6)


def attention(weights, x, heads, window=None):
    return prepare(weights, x, *self_attention(heads, 0.2, window))


@KV_TYPES
@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(6, 2, 12), None), (Heads(2, 2, 64), 70), (Heads(20, 1, 8), 5), (Heads(1, 1, 256), 20)]
)
def test_attention_matches_the_cpu_and_is_the_same_in_any_chunks(both, kv_dtype, tolerance, heads, window):
    x, pages = normal(150, sum(heads.qkv_sizes)), [*range(63, 53, -1)]

    def attended(weights):
        run = attention(weights, x, heads, window)
        whole = run(span(0, 150))
        cuts = [(0, 1), (1, 63), (63, 64), (64, 65), (65, 130), (130, 131), (131, 150)]
        parts = [run(span(0, 3, range(20, 21)), span(start, stop, pages))[3:] for start, stop in cuts]
        assert np.array_equal(np.concatenate(parts), whole)
        return whole

    np.testing.assert_allclose(*both(attended, kv_dtype), atol=tolerance)


@KV_TYPES
def test_a_page_that_has_left_the_window_may_hold_anything(both, kv_dtype, tolerance):
    heads = Heads(2, 1, 8)

    def attended(weights):
        run = attention(weights, normal(60, 32), heads, 9)
        expected = run(span(0, 60))[40:]
        assert np.array_equal(run(span(40, 60, [50, 50, 2, 3])), expected)  # nothing has written page 50
        return expected

    np.testing.assert_allclose(*both(attended, kv_dtype), atol=tolerance)


@KV_TYPES
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e9])
def test_a_token_that_overflows_spoils_no_earlier_row(gpu, kv_dtype, tolerance, poison):
    weights, heads, x = Weights(create_backend(gpu, kv_dtype)), Heads(1, 1, 4), normal(6, 12)
    clean = attention(weights, x, heads)(span(0, 6))
    x[4, 9] = poison
    spoiled = attention(weights, x, heads)(span(0, 6))
    assert np.array_equal(spoiled[:4], clean[:4])
    assert (np.isfinite if poison == 1e9 else np.isnan)(spoiled[4:]).all()


@KV_TYPES
def test_an_encoders_operations_and_cross_attention(both, kv_dtype, tolerance):
    heads, encoder_pages = Heads(2, 2, 6), [9, 3, 4, 8, 7]
    specs = [CrossAttentionSpec(name, heads, 70) for name in ("first", "second")]

    def encoded(weights):
        backend, table = weights.backend, weights.matrix(normal(70, 36).astype(np.float16))
        cache, encode, store = new_cache(backend, specs), Tracer(), Tracer()
        x = encode.add(encode.im2col(encode.im2col(encode.input(139, 4), 1), 2), encode.embed(table, "all"))
        x = encode.im2col(encode.bidirectional_attention(encode.split(x, heads.qkv_sizes), heads, 0.3), 1)
        rows = backend.compile_fixed(encode.finish(rows=x), weights)(normal(139, 4))["rows"]
        store.write_cache(*store.split(store.input(*rows.shape), heads.qkv_sizes)[:2], specs[1])
        backend.compile_fixed(store.finish(), weights, cache)(rows, encoder_pages)
        run = prepare(weights, normal(20, 12), lambda graph, x: graph.paged_attention(x, specs[1], 0.4), cache=cache)
        return np.append(rows, run(span(0, 20, encoder_pages=encoder_pages)))

    np.testing.assert_allclose(*both(encoded, kv_dtype), atol=tolerance)


def sample(weights, logits, batch):
    table, cache = weights.matrix(np.float32(logits), bits=32), new_cache(weights.backend, [ONE_HEAD], 4)
    run = compile_on_rows(weights, table, lambda graph, x: x, cache, Capacity(len(logits), 1, 64))
    return run([span(0, len(logits), range(4))]).sample(batch)


def assert_same_tokens(ours, theirs):
    for token, expected in zip(ours, theirs, strict=True):
        assert token.error == expected.error
        if not token.error:
            assert (token.token_id, list(token.top_logprobs)) == (expected.token_id, list(expected.top_logprobs))
            values = [[each.logprob, *each.top_logprobs.values()] for each in (token, expected)]
            np.testing.assert_allclose(*values, atol=2e-5)


@pytest.mark.parametrize(("width", "count"), [(20, 30), (333, 30), (9001, 12)])
def test_choices_draw_the_cpus_noise_and_make_its_cuts(both, width, count):
    draw, logits = np.random.default_rng(width), 2 * normal(count, width)
    logits[::2] = logits[::2].round()  # many ties

    def draw_metadata(row):
        settings = ([1, 1.3], [0, 0.4], [0, 0.27], [0, 0.6, 1.5], [0, 0, 7, 99999], [1, 0.31, 0.9], [0, 0.05])
        settings = SamplingSettings(
            *(draw.choice(options).item() for options in settings),
            noise_key=int(draw.integers(-(2**63), 2**63)),
            num_top_logprobs=int(draw.choice([0, 3, 25])),
            processed_logprobs=bool(draw.integers(2)),
        )
        sometimes = {
            "bias": {3: 2.5, 4: -math.inf, width + 5: 1},
            "scored_token": 7,
            "adjusted": np.float32(draw.standard_normal(width)),
            "allowed": draw.random(width) < 0.7,
            "tail": width - int(draw.choice([3, width // 2])),
        }
        fields = {name: value for name, value in sometimes.items() if draw.random() < 0.35}
        return SamplingMetadata(
            row, settings, int(draw.integers(9)), [*draw.integers(20, size=12).tolist(), width], **fields
        )

    batch = [draw_metadata(row) for row in draw.permutation(count).tolist()]
    assert_same_tokens(*both(lambda weights: sample(weights, logits, batch)))


def test_bad_logits_and_extreme_settings_fare_as_on_the_cpu(both):
    inf, nan = math.inf, math.nan
    logits = [[1, nan, 0, 0], [nan] * 4, [inf, 0, 0, 0], [-inf] * 4, [0, 9, 8.9, -inf], [-1, -0.0, 0.0, -0.0]]
    all_settings = [
        SamplingSettings(num_top_logprobs=2),
        SamplingSettings(temperature=1e-300),
        SamplingSettings(temperature=1, top_p=1e-300),
    ]
    all_settings += [
        SamplingSettings(temperature=1, min_p=1),
        SamplingSettings(temperature=1, top_k=1, processed_logprobs=True),
    ]
    batch = [SamplingMetadata(row, settings) for row in range(6) for settings in all_settings]
    batch.append(SamplingMetadata(4, SamplingSettings(), allowed=np.array([False, False, False, True])))
    ours, theirs = both(lambda weights: sample(weights, logits, batch))
    assert_same_tokens(ours, theirs)
    assert len({token.error for token in ours}) == 3
