"""The codebook types against the gguf package, which is the only source of what their bytes mean here."""

import gguf
import numpy as np
import pytest

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.utils.weight_types import CODEBOOK_TYPES, GGUF_TYPES
from tests.kernels.cpu.test_gguf_matmul import multiply, run
from tests.support.codebook_blocks import random_codebook_blocks, set_scales
from tests.support.gguf_blocks import dequantized
from tests.support.graphs import Weights

every_kind = pytest.mark.parametrize("kind", CODEBOOK_TYPES)
RUNS_OF_16 = ("IQ1_M", "IQ2_XS", "IQ2_S", "NVFP4")


@pytest.fixture(scope="module")
def backend():
    yield (backend := CpuBackend(2))
    backend.close()


def as_part(kind, blocks):
    return blocks.view(CODEBOOK_TYPES[kind].dtype)[..., 0]


def with_unit_scales(kind, blocks):
    """Its weights are then small multiples of an eighth."""
    set_scales(kind, blocks, 1)
    if kind == "NVFP4":
        blocks[..., :4] = 56 + blocks[..., :4] % 2 * 8
    return blocks


def test_every_type_that_the_gguf_package_dequantises_has_a_record_with_its_sizes():
    sizes = {}
    for kind, (num_weights, num_bytes) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.dequantize(np.zeros((1, num_bytes), np.uint8), kind)
        except NotImplementedError:
            continue
        sizes |= {kind.name: (num_weights, num_bytes)} if num_weights > 1 else {}
    assert {name: (each.num_weights, each.num_bytes) for name, each in (GGUF_TYPES | CODEBOOK_TYPES).items()} == sizes


@every_kind
def test_a_matrix_has_the_files_size_and_reads_back_as_its_bytes(backend, kind):
    blocks = np.random.default_rng(0).integers(0, 256, (77, 3, CODEBOOK_TYPES[kind].num_bytes), np.uint8)
    stack = backend.load_matrix([as_part(kind, blocks)])
    assert stack.matrices[0].data.nbytes == 96 * blocks[0].nbytes
    assert backend.read_weight(stack).dtype == CODEBOOK_TYPES[kind].dtype
    assert b"".join(each.tobytes() for each in backend.read_slices(stack, 64)) == blocks.tobytes()


@every_kind
def test_the_weights_have_the_gguf_packages_bits_for_any_bytes_and_any_finite_scale(backend, kind):
    """There are enough blocks to meet every entry of the largest codebook."""
    random, record = np.random.default_rng(0), CODEBOOK_TYPES[kind]
    blocks = random.integers(0, 256, (301, 1024 // record.num_weights, record.num_bytes), np.uint8)
    blocks[0], blocks[1] = 0, 255
    scales = random.integers(0, 0x7C00, blocks.shape[:2]) | random.choice([0, 0x8000], blocks.shape[:2])
    set_scales(kind, blocks, scales.astype(np.uint16).view(np.float16))
    weights = Weights(backend)
    table = weights.matrix(as_part(kind, blocks[:13]), as_part(kind, blocks[13:]))
    assert run(weights, table, lambda _, rows: rows, range(301)).tobytes() == dequantized(kind, blocks).tobytes()


@every_kind
def test_a_product_with_unit_vectors_picks_out_the_weights(backend, kind):
    blocks, x = with_unit_scales(kind, random_codebook_blocks(kind, (40, 512))), 127 * np.eye(512, dtype=np.float32)
    assert np.array_equal(multiply(backend, x, as_part(kind, blocks)), 127 * dequantized(kind, blocks).T)


@every_kind
def test_a_product_follows_the_documented_order_at_any_number_of_rows(backend, kind):
    """The inputs are bytes already, times a power of two. So a run's product is exact, and only its sum is rounded."""
    random, num_inputs, run_length = np.random.default_rng(0), 704 if kind == "NVFP4" else 768, 32
    run_length //= 2 if kind in RUNS_OF_16 else 1
    blocks, codes = random_codebook_blocks(kind, (70, num_inputs)), random.integers(-127, 128, (40, num_inputs))
    codes[:, ::32] = 127
    x, values = codes * 2.0 ** random.integers(-3, 3, (40, num_inputs // 32)).repeat(32, 1), dequantized(kind, blocks)
    expected = np.zeros((40, 70), np.float32)
    for k in range(0, num_inputs, run_length):
        expected = (x[:, k : k + run_length] @ values[:, k : k + run_length].T + expected).astype(np.float32)
    for num_rows in (1, 2, 7, 40):
        assert np.array_equal(multiply(backend, np.float32(x[:num_rows]), as_part(kind, blocks)), expected[:num_rows])


@every_kind
def test_the_largest_codes_and_inputs_do_not_overflow(backend, kind):
    """Each row of inputs has the signs of one output's weights. Some blocks repeat one byte, and so one entry."""
    blocks = random_codebook_blocks(kind, (256, 256))
    blocks[:] = np.arange(256)[:, None, None]
    values = dequantized(kind, with_unit_scales(kind, blocks)).astype(np.float64)
    x = np.where(values < 0, -127.0, 127.0)
    actual = multiply(backend, np.float32(x), as_part(kind, blocks))
    np.testing.assert_allclose(np.diag(actual), np.diag(x @ values.T), rtol=1e-6)
