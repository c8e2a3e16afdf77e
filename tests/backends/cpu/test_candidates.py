"""No choice of the tuner can change a bit. The portability test runs this for other CPUs too."""

import numpy as np
import pytest

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.memory import Arena
from sametoken.backends.cpu.products import Product
from sametoken.backends.cpu.program import Program
from sametoken.backends.cpu.tuning.candidates import RANGES
from sametoken.backends.matrices.twelve_bits import TwelveBitMatrix
from sametoken.backends.steps import Count, Strided, row_stride
from sametoken.kernels.cpu.walk import MAX_UNPACKED_CHUNK
from sametoken.utils.floats import BFLOAT16
from sametoken.utils.weight_types import BLOCK_TYPES, GGUF_TYPES, MXFP4
from tests.support.candidates import every_plan
from tests.support.gguf_blocks import random_blocks

NUM_OUTPUTS = 2100  # enough for the tasks of one thread to have several streams, and a last panel that is not full
DECODED = ("IQ2_XXS", "NVFP4")  # the other codebook types differ from these only in their readers
ROWS = [*range(1, 14), 25, RANGES[-2], RANGES[-2] + 1, 70]


@pytest.fixture(scope="module")
def backend():
    yield (backend := CpuBackend(1))
    backend.close()


def load(backend, kind):
    """Deeper than the longest chunk, and where the type allows, not a whole number of blocks."""
    random = np.random.default_rng(0)
    if kind in (*GGUF_TYPES, *DECODED):
        record = BLOCK_TYPES[kind]
        blocks = random_blocks(kind, (NUM_OUTPUTS, 768 if record.num_weights > 32 else 672))
        return backend.load_matrix([blocks.view(record.dtype)[..., 0]]).matrices[0]
    if kind == "mxfp4":
        blocks = random.integers(100, 140, (NUM_OUTPUTS // 32 * 32, 21 * MXFP4.num_bytes), np.uint8)
        return backend.load_matrix([blocks.view(MXFP4.dtype)]).matrices[0]
    values = random.standard_normal((NUM_OUTPUTS, 667), np.float32)
    if kind == "twelve_bits":
        return TwelveBitMatrix.pack([values.astype(BFLOAT16)], None, backend._pool, Arena(), None)
    bits = {"int8": 8, "int4": 4}.get(kind)
    return backend.load_matrix([values if bits else values.astype(kind)], bits=bits or 32).matrices[0]


def multiply(backend, matrix, x, plan):
    width, count = min(NUM_OUTPUTS, 32 * len(matrix.data)), Count()
    product, results = Product(matrix, range(width), len(x), plan), []
    inputs = Strided(x.ravel(), x.shape[1], matrix.num_inputs, count, len(x))
    y = Strided(np.empty(len(x) * row_stride(width), np.float32), row_stride(width), width, count, len(x))
    staged = np.zeros(product.staging_floats, np.float32)
    stage = product.stage_step(inputs, np.arange(len(x), dtype=np.int32), count, staged)
    program = Program([stage, product.multiply_step(staged, y, 1)])
    for num_rows in ROWS:
        y.data[:] = np.nan
        count.set(num_rows)
        backend._pool.run(program)
        assert np.isnan(y.data[num_rows * y.stride :]).all()
        results.append(y.as_array().copy())
    return results


@pytest.mark.parametrize(
    "kind", ["bfloat16", "float16", "float32", "twelve_bits", "mxfp4", "int8", "int4", *GGUF_TYPES, *DECODED]
)
def test_every_candidate_gives_the_same_bits_for_any_number_of_rows(backend, kind):
    matrix, like = load(backend, kind), load(backend, "bfloat16" if kind == "twelve_bits" else kind)
    x = np.random.default_rng(1).standard_normal((ROWS[-1], row_stride(matrix.num_inputs)), np.float32)
    expected = multiply(backend, like, x, next(every_plan(like.multiplier())))[-1]
    assert np.isfinite(expected).all()
    for plan in every_plan(matrix.multiplier()):
        unpacked = [each for each in plan.schedules if matrix.multiplier().methods[each.method].unpacker]
        assert all(each.chunk <= MAX_UNPACKED_CHUNK for each in unpacked)  # or it would overrun the scratch
        for actual in multiply(backend, matrix, x, plan):
            assert np.array_equal(actual, expected[: len(actual)]), (len(actual), plan)
