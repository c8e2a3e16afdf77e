"""The kernels for the block types of quantised safetensors."""

import ml_dtypes
import numpy as np
import pytest

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.tuning.trials import DEPTH
from sametoken.utils import scaled_blocks
from sametoken.utils.weight_types import SCALED_TYPES
from tests.backends.cpu.test_candidates import multiply as multiply_with_plan
from tests.kernels.cpu.test_gguf_matmul import multiply, run
from tests.support.candidates import every_plan
from tests.support.graphs import Weights

INTEGER = [name for name, kind in SCALED_TYPES.items() if kind.form in ("symmetric", "grouped")]
WIDENED = [name for name in SCALED_TYPES if name not in INTEGER]


@pytest.fixture(scope="module")
def backend():
    yield (backend := CpuBackend(1))
    backend.close()


def random_matrix(name, num_outputs, num_inputs=640, *, has_short_scales=False):
    """The blocks, and their weights. The first rows have each extreme code with each extreme zero point."""
    kind, random = SCALED_TYPES[name], np.random.default_rng(0)
    grid, top = (num_outputs, num_inputs // kind.num_weights), 2**kind.bits
    groups = np.arange(num_inputs, dtype=np.int32) // kind.num_weights
    groups = random.permutation(groups) if kind.form == "indexed" else groups
    scale_type = {"symmetric": ml_dtypes.bfloat16, "grouped": np.float16}.get(kind.form, np.float32)
    scales = 2.0 ** random.integers(-2, 2, grid) if has_short_scales else random.standard_normal(grid) * 1e-3
    scales = scales.astype(scale_type).astype(np.float32)
    codes, zeros = random.integers(0, top, (num_outputs, num_inputs), np.uint8), random.integers(0, top + 1, grid)
    codes[:4], zeros[:4] = [[0], [0], [top - 1], [top - 1]], [[0], [top], [0], [top]]
    if kind.form == "fp8":
        codes[codes & 0x7F == 0x7F] -= 1  # which is NaN
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    else:
        values = codes.astype(np.int32) - (8 if kind.form == "symmetric" else zeros[:, groups])
    blocks = np.empty(grid, scaled_blocks.dtype_of(kind, groups))
    scaled_blocks.set_factors(blocks, scales, zeros)
    scaled_blocks.set_codes(blocks, codes)
    return blocks, values.astype(np.float32) * scales[:, groups]


@pytest.mark.parametrize("name", SCALED_TYPES)
def test_a_matrix_holds_the_weights_exactly_and_reads_back_as_it_was_loaded(backend, name):
    blocks, values = random_matrix(name, 77)
    assert np.array_equal(scaled_blocks.dequantize(blocks), values)
    weights = Weights(backend)
    table = weights.matrix(blocks[:13], blocks[13:])
    assert np.array_equal(run(weights, table, lambda _, rows: rows, range(77)), values)
    slices = list(backend.read_slices(weights[table], 64))
    assert b"".join(each.tobytes() for each in slices) == blocks.tobytes()
    assert np.array_equal(np.concatenate(list(map(scaled_blocks.dequantize, slices))), values)


@pytest.mark.parametrize("name", WIDENED)
def test_a_widened_product_has_the_bits_of_the_same_weights_as_floats(backend, name):
    (blocks, values), x = random_matrix(name, 70), np.random.default_rng(0).standard_normal((40, 640), np.float32)
    assert np.array_equal(multiply(backend, x, blocks[:32], blocks[32:]), multiply(backend, x, values))


@pytest.mark.parametrize("name", INTEGER)
def test_an_integer_product_is_exact_for_whole_inputs_even_the_largest(backend, name):
    blocks, values = random_matrix(name, 70, 128, has_short_scales=True)
    extremes = [[127] * 128, [-127] * 128, [127, -127] * 64]
    x = np.float32([*extremes, *127 * np.eye(128)])
    for rows in (x[:1], x[:3], x):
        assert np.array_equal(multiply(backend, rows, blocks), rows.astype(np.float64) @ values.T)


@pytest.mark.parametrize("name", [*INTEGER, "fp8_64", "indexed_int4_32", "indexed_int8_128"])
def test_every_candidate_gives_the_same_bits_for_any_number_of_rows(backend, name):
    blocks, values = random_matrix(name, 96)
    (matrix,) = backend.load_matrix([blocks]).matrices
    x = np.random.default_rng(1).standard_normal((70, 704), np.float32)
    results = [multiply_with_plan(backend, matrix, x, plan) for plan in every_plan(matrix.multiplier())]
    expected = results[0][-1]
    exact = (x[:, :640] @ values.T)[:, : expected.shape[1]]
    assert np.linalg.norm(expected - exact) < 0.01 * np.linalg.norm(exact)
    assert all(np.array_equal(actual, expected[: len(actual)]) for each in results for actual in each)


@pytest.mark.parametrize("name", ["fp8_128", "indexed_int4_16"])
def test_the_tuners_sample_has_a_side_that_stays_within_its_panels(backend, name):
    (matrix,) = backend.load_matrix([random_matrix(name, 32)[0]]).matrices
    sample = matrix.sample(DEPTH, backend._pool)
    assert len(sample.side) == DEPTH // 2
    assert sample.data[0].nbytes - 64 <= sample.side.max() < sample.data[0].nbytes
