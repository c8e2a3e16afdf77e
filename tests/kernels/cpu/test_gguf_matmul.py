"""GGUF's types against the gguf package, which is the only source of what their bytes mean here."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Span
from sametoken.kernels.gguf_layouts import layout_of
from sametoken.utils.weight_types import GGUF_TYPES, IQ4_VALUES, Bits, Factor, Multipliers
from tests.support.gguf_blocks import dequantized, float16_factors, random_blocks
from tests.support.graphs import Weights, compile_on_rows, new_cache

every_kind = pytest.mark.parametrize("kind", GGUF_TYPES)


@pytest.fixture(scope="module")
def backend():
    yield (backend := CpuBackend(2))
    backend.close()


def as_part(kind, blocks):
    return blocks.view(GGUF_TYPES[kind].dtype)[..., 0]


def run(weights, table, operation, ids):
    cache, capacity = new_cache(weights.backend, []), Capacity(len(ids), 1, len(ids))
    compiled = compile_on_rows(weights, table, operation, cache, capacity)
    return compiled([Span(list(ids), range(len(ids)), 0, [], len(ids))]).read("logits", slice(None))


def multiply(backend, x, *parts):
    weights = Weights(backend)
    matrix = weights.matrix(*parts)
    return run(weights, weights.matrix(x), lambda graph, rows: graph.linear(rows, matrix), range(len(x)))


def code_bytes(kind):
    """The bytes of a block that hold low bits of codes, and those that hold high bits."""
    record = GGUF_TYPES[kind]
    return [
        slice(bits.start, bits.start + record.num_weights * bits.width // 8) if bits else slice(0)
        for bits in (record.codes, record.high_bits)
    ]


def with_codes(kind, blocks, code):
    (low, high), blocks = code_bytes(kind), blocks.copy()
    blocks[..., low], blocks[..., high] = code * 255 // (2 ** GGUF_TYPES[kind].codes.width - 1), 0
    return dequantized(kind, blocks).astype(np.float64)


def documented_product(kind, blocks, x):
    """Scales and minima are found by dequantising blocks whose codes are all 0 or all 1."""
    multipliers, has_minimum = GGUF_TYPES[kind].scale.multipliers, bool(GGUF_TYPES[kind].minimum)
    run_length, at_zero = multipliers.run_length if multipliers else 32, with_codes(kind, blocks, 0)
    first_step = IQ4_VALUES[1] - IQ4_VALUES[0] if GGUF_TYPES[kind].encoding == "iq4" else 1
    scales, minima = (with_codes(kind, blocks, 1) - at_zero) / first_step, -at_zero * has_minimum
    codes = np.rint((dequantized(kind, blocks) + minima) / np.where(scales, scales, 1))
    peaks = np.abs(x).reshape(len(x), -1, 32).max(-1).repeat(32, axis=1)
    inputs, input_scales = np.rint(x * (np.float32(127) / peaks)).astype(np.float64), peaks * np.float32(1 / 127)
    total = np.zeros((len(x), len(blocks)), np.float32)
    for k in range(0, x.shape[1], run_length):
        own = inputs[:, k : k + run_length]
        factors = np.outer(input_scales[:, k], scales[:, k].astype(np.float32))
        total = (own @ codes[:, k : k + run_length].T * factors + total).astype(np.float32)
        if has_minimum:
            sums = input_scales[:, k] * own.sum(-1).astype(np.float32)
            total = (np.outer(-sums.astype(np.float64), minima[:, k]) + total).astype(np.float32)
    return total


@every_kind
def test_a_record_has_the_gguf_packages_sizes(kind):
    record = GGUF_TYPES[kind]
    assert (record.num_weights, record.num_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


@pytest.mark.parametrize(
    ("kind", "changes", "rule"),
    [
        ("Q4_0", {"scale": Factor(4)}, "at one end"),
        ("Q4_0", {"num_bytes": 19}, "whole words"),
        ("Q4_0", {"codes": Bits(2, 4, 1)}, "a span is"),
        ("Q4_0", {"encoding": "e2m1"}, "go together"),
        ("Q4_K", {"scale": Factor(0, Multipliers(4, "int8"))}, "the same weights"),
        ("Q2_K", {"offset": 1}, "has no offset"),
    ],
)
def test_a_record_that_the_kernels_cannot_read_is_refused(kind, changes, rule):
    with pytest.raises(ValueError, match=rule):
        layout_of(replace(GGUF_TYPES[kind], **changes))


@every_kind
def test_a_matrix_reads_back_as_the_bytes_that_were_loaded(backend, kind):
    record = GGUF_TYPES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (77, 3, record.num_bytes), np.uint8)
    slices = list(backend.read_slices(backend.load_matrix([as_part(kind, blocks)]), 64))
    assert [(each.dtype, each.shape) for each in slices] == [(record.dtype, (64, 3)), (record.dtype, (13, 3))]
    assert b"".join(each.tobytes() for each in slices) == blocks.tobytes()


@every_kind
def test_the_weights_equal_the_gguf_packages_for_any_finite_scale(backend, kind):
    blocks, random = random_blocks(kind, (77, 512)), np.random.default_rng(0)
    for start in float16_factors(kind):
        bits = random.integers(0, 0x7C00, (*blocks.shape[:2], 1)) | random.choice([0, 0x8000], (*blocks.shape[:2], 1))
        blocks[..., start : start + 2] = bits.astype(np.uint16).view(np.uint8)
    if GGUF_TYPES[kind].scale.encoding == "e8m0":
        blocks[..., 0] = np.arange(blocks[..., 0].size).reshape(77, -1) % 253
    weights = Weights(backend)
    table = weights.matrix(as_part(kind, blocks[:13]), as_part(kind, blocks[13:]))
    assert np.array_equal(run(weights, table, lambda _, rows: rows, range(77)), dequantized(kind, blocks))


@every_kind
@pytest.mark.parametrize("num_rows", [1, 512])
def test_a_product_with_a_unit_vector_picks_out_those_weights(backend, kind, num_rows):
    blocks, x = random_blocks(kind, (40, 512)), 127 * np.eye(512, dtype=np.float32)
    for start in float16_factors(kind):
        blocks[..., start] = 0  # with so few bits in a scale, 127 times a weight is exact
    rows = range(0, 512, 512 if num_rows > 1 else 23)
    actual = [multiply(backend, x[row : row + num_rows], as_part(kind, blocks)) for row in rows]
    expected = [127 * dequantized(kind, blocks).T[row : row + num_rows] for row in rows]
    assert np.array_equal(actual, expected)


@every_kind
def test_a_product_follows_the_documented_order_at_any_number_of_rows(backend, kind):
    num_inputs = 768 if GGUF_TYPES[kind].num_weights == 256 else 608
    blocks, x = random_blocks(kind, (70, num_inputs)), np.random.default_rng(0).standard_t(3, (260, num_inputs))
    expected = documented_product(kind, blocks, x := x.astype(np.float32))
    exact = x @ dequantized(kind, blocks).T
    assert np.linalg.norm(expected - exact) < 0.015 * np.linalg.norm(exact)
    for num_rows in (*range(1, 15), 260):
        assert np.array_equal(multiply(backend, x[:num_rows], as_part(kind, blocks)), expected[:num_rows]), num_rows


@every_kind
def test_the_largest_codes_and_inputs_do_not_overflow(backend, kind):
    blocks, (low, high) = random_blocks(kind, (5, 256)), code_bytes(kind)
    for output, byte in enumerate((0x00, 0xFF, 0x80, 0x7F, 0x77)):
        blocks[output, :, low] = blocks[output, :, high] = byte
    x = np.float32([[1] * 256, [-1] * 256, [1, -1] * 128, [1, 1, -1, -1] * 64] * 3)
    for rows in (x[:2], x):
        assert np.array_equal(multiply(backend, rows, as_part(kind, blocks)), documented_product(kind, blocks, rows))


@every_kind
def test_an_input_that_is_not_finite_spoils_its_own_row_only(backend, kind):
    part, x = as_part(kind, random_blocks(kind, (33, 256))), np.ones((5, 256), np.float32)
    x[0, 3], x[1, 200], x[2] = np.nan, -np.inf, 0
    actual = multiply(backend, x, part)
    assert np.isnan(actual[:2]).all()
    assert not actual[2].any()
    assert np.array_equal(actual[3:], multiply(backend, x[3:], part))


@pytest.mark.parametrize("sizes", [(64, 32, 32, 32), (5, 40, 18, 1)])
def test_a_stack_of_several_types_gives_what_its_parts_do(backend, sizes):
    x = np.random.default_rng(0).standard_normal((20, 256), np.float32)
    kinds = ("Q4_K", "Q8_0", "Q6_K", "Q4_0")
    parts = [as_part(kind, random_blocks(kind, (size, 256))) for kind, size in zip(kinds, sizes, strict=True)]
    parts[1] = dequantized("Q8_0", random_blocks("Q8_0", (sizes[1], 256)))
    assert np.array_equal(multiply(backend, x, *parts), np.hstack([multiply(backend, x, part) for part in parts]))
