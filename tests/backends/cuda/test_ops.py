"""Each kernel beside the CPU backend's."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest

from sametoken.assembly.devices import new_backend
from sametoken.assembly.options import Options
from sametoken.backends.choice import Choice, Policy
from sametoken.backends.interface import Capacity, Heads, Linear, Norm, Rotary, Span

pytestmark = pytest.mark.gpu
ONE_HEAD = Heads(1, 1, 2)
KV_TYPES = pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 2e-5), ("float16", 5e-3)])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def both(gpu):
    """What a function returns for the GPU's backend, and for the CPU's."""

    def both(function, kv_dtype="float32"):
        backends = (contextlib.closing(new_backend(Options(device=each, kv_dtype=kv_dtype))) for each in (gpu, "cpu"))
        with contextlib.ExitStack() as stack:
            return [function(stack.enter_context(backend)) for backend in backends]

    return both


def prepare(backend, x, operation, heads=ONE_HEAD, cache=None, source_length=0):
    """Token i stands for row i of `x`. Returns a function from spans to the rows that they asked for."""
    table, capacity = backend.load_matrix([x], bits=32), Capacity(len(x), 4, 64, 512, source_length)
    run = backend.prepare(
        lambda ops: ops.keep_logit_rows(operation(ops, ops.embed_tokens(table))),
        cache or backend.new_cache(1, heads, 64),
        capacity,
    )

    def rows(*spans):
        result = run(spans)
        return np.array([backend.read_logits(result, row) for row in range(sum(span.num_logits for span in spans))])

    return rows


def span(start, stop, pages=range(32), **changes):
    return Span(range(start, stop), range(start, stop), start, pages, stop - start)._replace(**changes)


def apply(backend, x, operation, **changes):
    return prepare(backend, x, operation)(span(0, len(x), **changes))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (70, 33, 127), (3, 64, 300), (2, 8200, 20)])
def test_matmul_rounds_its_inputs_to_the_weights_type_and_nothing_else(both, dtype, rows, outputs, inputs):
    x, weight = normal(rows, inputs), normal(outputs, inputs).astype(dtype)

    def product(backend):
        matrix = backend.load_matrix(np.array_split(weight, min(2, outputs)), bits=32 if dtype == np.float32 else None)
        layer = Linear(matrix, backend.load_vector(normal(outputs)))
        rounded = x.astype(dtype).astype(np.float32) if backend.name == "cpu" else x
        # The first reads a 16-bit buffer, and the second a float32 one that a sum reads too.
        narrow = apply(backend, rounded, lambda ops, x: ops.linear(x, layer))
        wide = apply(backend, rounded, lambda ops, x: [ops.linear(x, layer), ops.add(x, x)][0])
        assert np.array_equal(narrow, wide)
        return narrow

    np.testing.assert_allclose(*both(product), atol=2e-4)


@pytest.mark.parametrize(
    ("values", "stored"), [([1.5, 2**100], "bfloat16"), ([1.001, 3], "float16"), ([1.001, 70001], "bfloat16")]
)
def test_a_float32_matrix_takes_the_16_bit_type_that_suits_it(gpu, values, stored):
    backend, matrix = new_backend(Options(device=gpu)), np.float32([values])
    old = backend.load_matrix([np.float16([[0, 0]])])
    for weight in (backend.load_matrix([matrix]), backend.load_matrix([matrix], old)):
        assert backend.read_weight(weight).dtype.name == stored
        assert np.array_equal(backend.read_weight(weight), matrix.astype(stored))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu", "square", "log10"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_activations(both, activation, is_gated):
    x = np.concatenate([3 * normal(9, 262), 200 * normal(1, 262)])

    def operation(ops, x):
        first, second = ops.split(x, [131, 131])
        return ops.activate(first, activation, second if is_gated else None)

    np.testing.assert_allclose(*both(lambda backend: apply(backend, x, operation)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "num_groups"), [(1, 1), (20, 3), (1030, 1)])
def test_norms(both, centered, width, num_groups):
    def normalized(backend):
        bias = backend.load_vector(normal(width)[::-1]) if centered else None
        norm = Norm(backend.load_vector(normal(width)), bias, 1e-3, centered)
        return apply(backend, 2 + normal(3, width * num_groups), lambda ops, x: ops.normalize(x, norm))

    np.testing.assert_allclose(*both(normalized), atol=2e-5)


@pytest.mark.parametrize(("head_width", "num_pairs"), [(12, 6), (40, 3), (256, 128)])
def test_rotation_and_learned_positions(both, head_width, num_pairs):
    x, rotary = normal(9, 3 * head_width), Rotary(tuple(0.9**pair for pair in range(num_pairs)), 1.25)

    def turned(backend):
        table = backend.load_matrix([normal(20, x.shape[1]).astype(np.float16)])
        added = apply(
            backend, x, lambda ops, x: ops.add(ops.scale(x, 3), ops.embed_positions(table)), positions=[19] * 9
        )
        far = [0, 1, 5, 5, 2, 999, 65_537, 1_000_003, 2**24 - 1]
        return added, apply(backend, x, lambda ops, x: ops.rotate(x, head_width, rotary), positions=far)

    np.testing.assert_allclose(*both(turned), atol=2e-6)


def attention(backend, x, heads, window=None):
    return prepare(backend, x, lambda ops, x: ops.attend(*ops.split(x, heads.qkv_widths), 0, 0.2, window), heads)


@KV_TYPES
@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(6, 2, 12), None), (Heads(2, 2, 64), 70), (Heads(20, 1, 8), 5), (Heads(1, 1, 256), 20)]
)
def test_attention_matches_the_cpu_and_is_the_same_in_any_chunks(both, kv_dtype, tolerance, heads, window):
    x, pages = normal(150, sum(heads.qkv_widths)), [*range(63, 53, -1)]

    def attended(backend):
        run = attention(backend, x, heads, window)
        whole = run(span(0, 150))
        cuts = [(0, 1), (1, 63), (63, 64), (64, 65), (65, 130), (130, 131), (131, 150)]
        parts = [run(span(0, 3, range(20, 21)), span(start, stop, pages))[3:] for start, stop in cuts]
        assert np.array_equal(np.concatenate(parts), whole)
        return whole

    np.testing.assert_allclose(*both(attended, kv_dtype), atol=tolerance)


@KV_TYPES
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e9])
def test_a_token_that_overflows_spoils_no_earlier_row(gpu, kv_dtype, tolerance, poison):
    backend, heads, x = new_backend(Options(device=gpu, kv_dtype=kv_dtype)), Heads(1, 1, 4), normal(6, 12)
    clean = attention(backend, x, heads)(span(0, 6))
    x[4, 9] = poison
    spoiled = attention(backend, x, heads)(span(0, 6))
    assert np.array_equal(spoiled[:4], clean[:4])
    assert (np.isfinite if poison == 1e9 else np.isnan)(spoiled[4:]).all()


@KV_TYPES
def test_an_encoders_operations_and_cross_attention(both, kv_dtype, tolerance):
    heads, source_pages = Heads(2, 2, 6), [9, 3, 4, 8, 7]

    def encoded(backend):
        table, cache = backend.load_matrix([normal(70, 36).astype(np.float16)]), backend.new_cache(2, heads, 64)

        def encode(ops, x):
            x = ops.add(ops.neighbours(ops.neighbours(x, 1), 2), ops.table(table))
            return ops.neighbours(ops.attend_all(*ops.split(x, heads.qkv_widths), heads, 0.3), 1)

        def store(ops, x):
            ops.store(*ops.split(x, heads.qkv_widths)[:2], 1)
            return x

        rows = backend.prepare_block(encode, (139, 4))(normal(139, 4))
        backend.prepare_block(store, rows.shape, cache)(rows, source_pages)
        run = prepare(backend, normal(20, 12), lambda ops, x: ops.attend_source(x, 1, 0.4), heads, cache, 70)
        return np.append(
            rows,
            run(
                span(0, 20, source_pages=source_pages),
            ),
        )

    np.testing.assert_allclose(*both(encoded, kv_dtype), atol=tolerance)


def choose(backend, logits, choices):
    table, cache = backend.load_matrix([np.float32(logits)], bits=32), backend.new_cache(1, ONE_HEAD, 4)
    run = backend.prepare(lambda ops: ops.embed_tokens(table), cache, Capacity(len(logits), 1, 4, 64))
    return backend.choose(run([span(0, len(logits), range(4))]), choices)


def assert_same_picks(ours, theirs):
    for pick, expected in zip(ours, theirs, strict=True):
        assert pick.error == expected.error
        if not pick.error:
            assert (pick.token_id, list(pick.top_logprobs)) == (expected.token_id, list(expected.top_logprobs))
            values = [[each.logprob, *each.top_logprobs.values()] for each in (pick, expected)]
            np.testing.assert_allclose(*values, atol=2e-5)


@pytest.mark.parametrize(("width", "count"), [(20, 30), (333, 30), (9001, 12)])
def test_choices_draw_the_cpus_noise_and_make_its_cuts(both, width, count):
    draw, logits = np.random.default_rng(width), 2 * normal(count, width)
    logits[::2] = logits[::2].round()  # many ties

    def draw_choice(row):
        settings = ([1, 1.3], [0, 0.4], [0, 0.27], [0, 0.6, 1.5], [0, 0, 7, 99999], [1, 0.31, 0.9], [0, 0.05])
        policy = Policy(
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
        return Choice(row, policy, int(draw.integers(9)), [*draw.integers(20, size=12).tolist(), width], **fields)

    choices = [draw_choice(row) for row in draw.permutation(count).tolist()]
    assert_same_picks(*both(lambda backend: choose(backend, logits, choices)))


def test_bad_logits_and_extreme_settings_fare_as_on_the_cpu(both):
    inf, nan = math.inf, math.nan
    logits = [[1, nan, 0, 0], [nan] * 4, [inf, 0, 0, 0], [-inf] * 4, [0, 9, 8.9, -inf], [-1, -0.0, 0.0, -0.0]]
    policies = [Policy(num_top_logprobs=2), Policy(temperature=1e-300), Policy(temperature=1, top_p=1e-300)]
    policies += [Policy(temperature=1, min_p=1), Policy(temperature=1, top_k=1, processed_logprobs=True)]
    choices = [Choice(row, policy) for row in range(6) for policy in policies]
    choices.append(Choice(4, Policy(), allowed=np.array([False, False, False, True])))
    ours, theirs = both(lambda backend: choose(backend, logits, choices))
    assert_same_picks(ours, theirs)
    assert len({pick.error for pick in ours}) == 3
